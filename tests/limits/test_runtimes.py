"""Java, Node, Go and OpenBLAS size themselves from the sandbox's limits, and say nothing of it."""

import os
import shutil
import subprocess

import pytest

MIB = 1 << 20
CORES = len(os.sched_getaffinity(0))

JAVA = """
import java.lang.management.ManagementFactory;

class Sizes {
    public static void main(String[] arguments) {
        var system = ManagementFactory.getPlatformMXBean(
            com.sun.management.OperatingSystemMXBean.class);
        system.getCpuLoad();
        system.getProcessCpuLoad();
        System.out.println(Runtime.getRuntime().maxMemory() + " " + system.getTotalMemorySize()
            + " " + Runtime.getRuntime().availableProcessors()
            + " " + System.getProperty("user.home"));
    }
}
"""
GO = """
package main

import ("runtime"; "runtime/debug"; "fmt")

func main() { fmt.Println(debug.SetMemoryLimit(-1), runtime.GOMAXPROCS(0)) }
"""


def installed(name):
    return shutil.which(name, path="/usr/local/bin:/usr/bin") or pytest.skip(f"needs {name}")


def words(result):
    assert result.stderr == ""
    return result.out.split()


@pytest.fixture(scope="module")
def java(public_folder):
    """The options and command that run the Java program."""
    folder = public_folder / "java"
    folder.mkdir()
    (folder / "Sizes.java").write_text(JAVA)
    subprocess.run([installed("javac"), folder / "Sizes.java"], check=True)
    return ("--ro", f"{folder}:/app", "java", "-cp", "/app", "Sizes")


@pytest.mark.cgroup
@pytest.mark.slow
def test_java_sees_the_limits_that_were_set(hutch, java):
    heap, memory, cores, _ = words(hutch.run("--memory", "512M", "--cpus", "1", *java))
    assert (int(memory), cores) == (512 * MIB, "1")
    assert int(heap) <= 128 * MIB


@pytest.mark.cgroup
@pytest.mark.slow
def test_java_sees_the_default_limit(hutch, java):
    assert int(words(hutch.run(*java))[1]) == 2048 * MIB


@pytest.mark.slow
def test_java_finds_its_home(hutch, java):
    assert words(hutch.run("--quiet", *java))[3] == "/home/user"


@pytest.mark.cgroup
@pytest.mark.slow
def test_mounts_for_java_show_none_of_the_hosts_figures(hutch):
    script = "find /sys/fs/cgroup | sort"
    assert hutch.sh(script, "--memory", "2G").out == hutch.sh(script).out != ""


@pytest.mark.cgroup
def test_nodes_heap_follows_the_memory_limit(hutch):
    code = "console.log(String(v8.getHeapStatistics().heap_size_limit))"
    small, large = (
        int(words(hutch.run("--memory", size, installed("node"), "-e", code))[0])
        for size in ("512M", "2G")
    )
    assert small < 512 * MIB < large < 2048 * MIB


@pytest.mark.cgroup
@pytest.mark.slow
def test_go_follows_the_limits(hutch):
    hutch.write("sizes.go", GO)
    assert words(hutch.run("--rw", ".", installed("go"), "build", "sizes.go")) == []
    memory, workers = words(hutch.run("--ro", ".", "--memory", "100M", "--cpus", "0.5", "./sizes"))
    assert (int(memory), workers) == (90 * MIB, "1")
    assert words(hutch.run("--ro", ".", "./sizes"))[1] == str(CORES)


def test_thread_counts_fit_the_task_limit_unless_the_caller_chooses(hutch):
    script = "echo $GOMAXPROCS $OMP_NUM_THREADS"
    assert hutch.sh(script, "--pids", "6").out == "1 1"
    assert hutch.sh(script, "--pids", "6", "--env", "OMP_NUM_THREADS=3").out == "1 3"
