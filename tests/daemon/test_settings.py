import codecs
import os

import pytest

from laneway_abi import defaults
from laneway_daemon.configuration import load_settings
from laneway_daemon.machine import Machine
from laneway_daemon.settings import Settings, SettingsError
from laneway_daemon.workers.sizing import (
    CpuShare,
    cpu_shares,
    decode_choices,
    kv_budget_bytes,
    llama_cpp_environment,
    thread_cpus,
)

GIB = 2**30


def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path):
    config = tmp_path / "laneway.toml"
    config.write_bytes(codecs.BOM_UTF8 + b"lanes = 1\r\n\r\nworkers = 1\r\nKV-Tokens = 999\r\n")
    settings = load_settings(
        [f"--config={config}", "--lanes=3"], {"LANEWAY_LANES": "2", "LANEWAY_WORKERS": "2"}
    )
    assert settings == Settings(lanes=3, workers=2, kv_tokens=999)


def test_the_configuration_may_be_named_from_home_like_any_other_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "c.toml").write_text('socket = "~/socket"')
    assert load_settings(["--config=~/c.toml"], {}).socket == str(tmp_path / "socket")


@pytest.mark.parametrize(
    ("flags", "environment", "file", "message"),
    [
        (["--lanes=0"], {}, "", "--lanes cannot be '0'"),
        (["--weights=q3"], {}, "", "q8, q6, q5, q4 or bf16"),
        ([], {}, 'engine = "ggml"', "engine in .* auto, native or llama.cpp"),
        ([], {"LANEWAY_ENGINE": "ggml"}, "", "LANEWAY_ENGINE cannot be 'ggml'"),
        (["--hang-timeout=nan"], {}, "", "--hang-timeout"),
        (["--context=100", "--kv-tokens=50"], {}, "", "cannot hold one --context"),
        (["--model=a", "--model=a"], {}, "", "listed twice"),
        ([], {"LANEWAY_THREADS": "many"}, "", "LANEWAY_THREADS cannot be 'many'"),
        ([], {}, "treads = 2", "unknown key 'treads'; did you mean 'threads'"),
        ([], {}, "lanes = 2.5", "lanes in .* cannot be 2.5"),
        ([], {}, "lanes", "line 1"),
    ],
)
def test_a_bad_setting_is_named_with_its_source(tmp_path, flags, environment, file, message):
    (tmp_path / "c.toml").write_text(file + "\n")
    with pytest.raises(SettingsError, match=message):
        load_settings(flags, {"LANEWAY_CONFIG": str(tmp_path / "c.toml"), **environment})


def test_default_paths_follow_systemd_and_then_xdg(monkeypatch):
    monkeypatch.setattr(
        os,
        "environ",
        {
            "HOME": "/h",
            "XDG_RUNTIME_DIR": "/r",
            "STATE_DIRECTORY": "/s:/t",
            "XDG_CACHE_HOME": "relative",
        },
    )
    paths = [
        defaults.state_dir(),
        defaults.cache_dir(),
        defaults.socket_to_serve(),
        *defaults.sockets_to_try(),
    ]
    assert list(map(str, paths)) == [
        "/s",
        "/h/.cache/laneway",
        *["/r/laneway/laneway.sock"] * 2,
        "/run/laneway/laneway.sock",
    ]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Four cores of two threads each, 64 GiB, and the given files."""

    def build(files):
        siblings = {
            f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}"
            for n in range(8)
        }
        for name, text in {
            "proc/meminfo": f"MemTotal: 1 kB\nMemAvailable: {64 * 2**20} kB",
            **siblings,
            **files,
        }.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return Machine(tmp_path)

    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    return build


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/slice/unit\n",
            "sys/fs/cgroup/slice/unit/cpu.max": "max 100000",
            "sys/fs/cgroup/slice/unit/memory.max": "max",
            "sys/fs/cgroup/slice/cpu.max": "350000 100000",
            "sys/fs/cgroup/slice/memory.max": str(4 * GIB),
            "sys/fs/cgroup/slice/memory.stat": f"anon {GIB}\nfile {2 * GIB}",
        },
        {
            "proc/self/cgroup": "4:memory:/slice/unit\n2:cpu,cpuacct:/slice/unit\n0::/\n",
            "sys/fs/cgroup/cpu,cpuacct/slice/unit/cpu.cfs_quota_us": "-1",
            "sys/fs/cgroup/cpu,cpuacct/slice/cpu.cfs_quota_us": "350000",
            "sys/fs/cgroup/cpu,cpuacct/slice/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": str(4 * GIB),
            "sys/fs/cgroup/memory/memory.stat": f"total_rss {GIB}",
        },
    ],
    ids=["v2", "v1"],
)
def test_a_limit_on_a_parent_cgroup_sizes_the_threads_and_the_pool(machine, files):
    limited = machine(files)
    assert cpu_shares(Settings(), limited)[0].threads == 3
    assert limited.available_bytes() == 3 * GIB
    assert kv_budget_bytes(limited.available_bytes() - GIB, 1, 1) == GIB


def test_workers_get_whole_cores_and_decode_on_one_thread_of_each(machine):
    assert cpu_shares(Settings(workers=2), machine({})) == [
        CpuShare([[0, 4], [1, 5]], 4, 2),
        CpuShare([[2, 6], [3, 7]], 4, 2),
    ]


@pytest.fixture
def topology(machine, monkeypatch):
    """Builds a machine from its sockets, each a list of its cores' CPUs."""

    def build(*sockets, others=()):
        files = {}
        for socket, cores in enumerate(sockets):
            for core in cores:
                for cpu in core:
                    at = f"sys/devices/system/cpu/cpu{cpu}/topology"
                    files[f"{at}/physical_package_id"] = f"{socket}\n"
                    files[f"{at}/thread_siblings_list"] = "-".join(map(str, core)) + "\n"
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(len(files) // 2)))
        return machine(files | dict(others))

    return build


HYBRID = [[n, n + 1] for n in range(0, 12, 2)] + [[n] for n in range(12, 20)]


@pytest.mark.parametrize("workers", [1, 2, 3, 5, 14])
def test_no_two_workers_share_a_core_of_a_hybrid_cpu(topology, workers):
    shares = cpu_shares(Settings(workers=workers), topology(HYBRID))
    assert [core for share in shares for core in share.cores] == HYBRID
    assert [share.threads for share in shares] == [len(share.cpus) for share in shares]


def test_llama_cpps_decode_threads_each_get_a_core_of_a_hybrid_cpu(topology):
    (share,) = cpu_shares(Settings(), topology(HYBRID))
    environment = llama_cpp_environment(share)
    first_places = environment["OMP_PLACES"].split(",")[: share.decode_threads]
    assert first_places == [f"{{{core[0]}}}" for core in HYBRID]
    assert environment["OMP_PROC_BIND"] == "close"


@pytest.mark.parametrize(
    "sockets",
    [(range(12), range(12, 24)), (range(0, 24, 2), range(1, 24, 2))],
    ids=["numbered in runs", "numbered alternately"],
)
def test_two_workers_get_a_socket_each(topology, sockets):
    machine = topology(*([[cpu] for cpu in cpus] for cpus in sockets))
    shares = cpu_shares(Settings(workers=2), machine)
    assert [share.cpus for share in shares] == list(map(list, sockets))


def test_native_threads_fill_performance_cores_then_efficiency_cores_then_second_cpus(topology):
    machine = topology(HYBRID, others={"sys/devices/cpu_atom/cpus": "12-19\n"})
    (share,) = cpu_shares(Settings(), machine)
    kinds = [range(0, 12, 2), range(12, 20), range(1, 12, 2)]
    assert thread_cpus(share, machine) == [list(kind) for kind in kinds for _ in kind]
    assert decode_choices(share, Settings(), machine) == [14, 6, 7, 20]
    assert decode_choices(share, Settings(decode_threads=14), machine) == []


def test_an_arm_cpus_little_cores_come_last(topology):
    capacities = {
        f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity": "414\n" if cpu < 4 else "1024\n"
        for cpu in range(8)
    }
    machine = topology([[cpu] for cpu in range(8)], others=capacities)
    (share,) = cpu_shares(Settings(), machine)
    assert thread_cpus(share, machine) == [[4, 5, 6, 7]] * 4 + [[0, 1, 2, 3]] * 4


def test_neighbouring_threads_and_whole_workers_share_a_numa_node(topology):
    nodes = {f"sys/devices/system/cpu/cpu{cpu}/node{cpu % 2}/cpulist": "" for cpu in range(4)}
    machine = topology([[cpu] for cpu in range(4)], others=nodes)
    (share,) = cpu_shares(Settings(), machine)
    assert thread_cpus(share, machine) == [[0, 2], [0, 2], [1, 3], [1, 3]]
    assert [share.cpus for share in cpu_shares(Settings(workers=2), machine)] == [[0, 2], [1, 3]]


@pytest.mark.parametrize("threads", [2, 9])
def test_too_few_threads_for_the_cores_or_too_many_are_left_to_linux(machine, threads):
    (share,) = cpu_shares(Settings(threads=threads), machine({}))
    assert thread_cpus(share, machine({})) == []


def test_a_small_machine_tries_no_other_count_of_threads(topology):
    machine = topology([[0], [1]])
    assert decode_choices(*cpu_shares(Settings(), machine), Settings(), machine) == [2]


def test_more_workers_than_cores_get_a_cpu_each(machine):
    shares = cpu_shares(Settings(workers=8), machine({}))
    assert [share.cpus for share in shares] == [[cpu] for cpu in (0, 4, 1, 5, 2, 6, 3, 7)]


@pytest.mark.parametrize(
    ("threads", "places"),
    [(1, "{0,3,1,4,2,5}"), (3, "{0,3},{1,4},{2,5}"), (4, "{0},{1,4},{2,5},{3}"), (7, None)],
)
def test_llama_cpps_threads_divide_a_workers_cpus(threads, places):
    environment = llama_cpp_environment(CpuShare([[0, 3], [1, 4], [2, 5]], threads, 1))
    assert environment.get("OMP_PLACES") == places
