def problems(job, hardware):
    if job.settings.train_batch_size % job.settings.actor_micro_batch:
        yield "micro must divide batch."
