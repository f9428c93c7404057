STEPS = 2


def config(job, hardware, scratch):
    return {"steps": STEPS}


def doubt(job, log, scratch):
    return None if f"step {STEPS}" in log.read_text() else "it ran no steps"


def timed(job, hardware, log, scratch):
    return None
