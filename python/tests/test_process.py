"""What needs a process of its own: a limit on memory, a signal, and another version of PyTorch."""

import subprocess
import sys

import pytest


def run(program):
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=300, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_running_out_of_the_host_s_memory_is_a_memory_error():
    program = """
import resource, numpy as np, warploom
ones = lambda *shape, dtype=np.float32: np.broadcast_to(dtype(1), shape)
large = warploom.quantize(ones(4096, 4096))
warploom.matmul(ones(512, 512), ones(512, 512))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (32 << 20), -1))
for work in [
    lambda: warploom.matmul(ones(8192, 1), ones(1, 8192)),
    lambda: warploom.quantize(ones(16384, 16384)),
    lambda: large.dequantize(),
    lambda: warploom.QuantizedWeight.stack([large] * 16),
    lambda: warploom.quantize_activations(ones(16384, 16384), "int8"),
]:
    try:
        work()
    except MemoryError:
        print("refused")
print(warploom.matmul(ones(3), ones(3)))
"""
    assert run(program) == [*["refused"] * 5, "3.0"]


def test_ctrl_c_ends_a_product_that_would_take_hours():
    program = """
import signal, numpy as np, warploom
signal.signal(signal.SIGALRM, signal.default_int_handler)
ones = np.broadcast_to(np.float32(1), (1024, 1 << 30))
signal.setitimer(signal.ITIMER_REAL, 0.2)
try:
    warploom.linear(ones, ones)
except KeyboardInterrupt:
    print(warploom.linear(ones[:, :512], ones[:, :512]).min())
"""
    assert run(program) == ["512.0"]


def test_a_pytorch_that_is_too_old_gets_one_line():
    program = """
import sys, types, warploom
sys.modules["torch"] = types.SimpleNamespace(__version__="2.5.1+cu124")
tensor = type("Tensor", (), {"__torch_function__": None})()
for use in [lambda: warploom.matmul(tensor, tensor), lambda: __import__("warploom.torch")]:
    try:
        use()
    except ImportError as refusal:
        print(refusal)
"""
    assert run(program) == ["Warploom needs PyTorch 2.6 or later, but this is 2.5.1+cu124"] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares the threads")
def test_products_on_tensors_run_on_pytorch_s_threads_except_in_a_forked_child():
    program = """
import os, signal, torch
torch.set_num_threads(3)
x = torch.ones(512, 512)
x @ x + x
def multiply():
    import warploom
    print(warploom.matmul(x, x)[-1, -1].item(), len(os.listdir("/proc/self/task")) == threads, flush=True)
def in_child():
    if os.fork() == 0:
        signal.alarm(60)
        os.environ["RAYON_NUM_THREADS"] = str(threads + 1)
        multiply()
        os._exit(0)
    os.wait()
threads = len(os.listdir("/proc/self/task"))
in_child()
multiply()
in_child()
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.2)
try:
    __import__("warploom").linear(*[torch.ones(()).expand(1024, 1 << 30)] * 2)
except KeyboardInterrupt:
    multiply()
"""
    assert run(program) == ["512.0 False", "512.0 True", "512.0 False", "512.0 True"]
