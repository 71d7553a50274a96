"""Media on a server that takes 50 ms to answer, against the same media on a local disk."""

from dataclasses import replace

from benchmarks.harness import job, main, report
from benchmarks.meter import measure
from tests.support.servers import serving


def qa() -> None:
    fields = {"family": "internvl", "length": 16384, "env": {"PROBE_DIGESTS": "0", "NO_PROXY": "127.0.0.1"}}
    local, remote = (job("qa", 200, label, **fields) for label in ("local", "remote"))
    (data,) = local.datasets
    with serving(data.parent, delay=0.05) as server:
        remote.out.mkdir(parents=True)
        (remote.out / data.name).write_text(data.read_text().replace(str(data.parent.resolve()), server.url))
        remote_rate = measure(replace(remote, datasets=[remote.out / data.name])).rows_per_second
    share = remote_rate / measure(local).rows_per_second
    figure = f"{remote_rate:.1f} rows/s from {len(server.requests)} objects, {share:.0%} of local"
    report("qa, 50 ms for each object", figure, share >= 0.7 and bool(server.requests))


if __name__ == "__main__":
    main(qa)
