def test_it_shows_the_visible_cards_and_what_others_hold(cli, driver, monkeypatch):
    driver.add("GPU-a")
    driver.add("GPU-b", used_mib=3072)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    (gpu,) = cli("devices", "--json").json["gpus"]
    assert (gpu["index"], gpu["card"], gpu["selector"]) == (0, "A100-40GB", "GPU-b")
    shown = cli("devices").stdout
    assert all(text in shown for text in ("3.0 GiB", "CUDA_VISIBLE_DEVICES=1", "580.65.06"))
    assert "GPU-a" not in shown


def test_without_a_driver_it_says_so_and_shows_the_cpu(cli, driver):
    driver.init_error.value = 9
    finished = cli("devices")
    assert (finished.status, finished.stderr) == (0, "")
    assert "no NVIDIA driver" in finished.stdout
    cpu = cli("devices", "--json").json["cpu"]
    assert 0 < cpu["available_mib"] <= cpu["total_mib"]
