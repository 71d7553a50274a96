from tests.support.data import tags, texts


def test_llamafactorys_ray_mode_on_a_local_cluster(train, tmp_path):
    cluster = {"address": "local", "num_cpus": 20, "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    settings = {"ray_num_workers": 2, "ray_init_kwargs": cluster, "master_addr": "127.0.0.1", "ddp_backend": "gloo"}
    env = {"USE_RAY": "1", "RAY_USAGE_STATS_ENABLED": "0", "RAY_enable_worker_prestart": "0", "PROBE_RAY": "2"}
    env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this keeps the cluster on loopback
    run = train(texts(tmp_path, "a", 12), batch=2, step_seconds=None, settings=settings, env=env, command_line=True)
    assert "12 rows, 3 steps per epoch" in run.log
    assert sorted(run.tags()) == sorted(tags("a", 12))
    assert run.summary()["train"]["rows"] == 12
