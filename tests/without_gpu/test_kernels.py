"""The CUDA kernels, compiled for real cards and executed on the CPU."""

import ctypes
import importlib.util
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from highball.comm.compression import cuda, kernels, reference
from highball.comm.compression.format import Format
from highball.comm.compression.mask import Mask
from tests.support.codec_cases import assert_like_reference, seeded_cases


def nvrtc_output(architecture, kind):
    found = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.cuda_nvrtc")
    if not found:
        pytest.skip("needs the nvidia-cuda-nvrtc-cu12 wheel")
    nvrtc = ctypes.CDLL(str(Path(found.submodule_search_locations[0], "lib", "libnvrtc.so.12")))
    program = ctypes.c_void_p()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), cuda.SOURCE.read_bytes(), b"kernels.cu", 0, None, None) == 0
    # CuPy adds the last option to every compilation.
    options = [option.encode() for option in (*cuda.OPTIONS, f"-arch={architecture}", "-ftz=true")]
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))

    def fetch(what):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    log = fetch("ProgramLog").decode()
    assert status == 0 and "kernels.cu" not in log, log
    return fetch(kind)


@pytest.mark.parametrize("architecture", ["sm_70", "sm_75", "sm_86", "sm_89", "sm_90", "sm_120"])
def test_nvrtc_compiles_every_kernel(architecture):
    binary = nvrtc_output(architecture, "CUBIN")
    assert binary.startswith(b"\x7fELF") and b".text.encode" in binary and b".text.add_decoded" in binary


def test_no_arithmetic_is_flushed_fused_or_approximated():
    instructions = {word for word in nvrtc_output("compute_80", "PTX").decode().split() if word.endswith(".f32")}
    assert "div.rn.f32" in instructions
    # What remains works on small whole numbers, or is a rounding whose flush the emulator reproduces.
    assert {word for word in instructions if ".ftz" in word or "approx" in word} <= {
        "cvt.rni.ftz.s32.f32",
        "cvt.rmi.ftz.s32.f32",
        "cvt.rzi.ftz.u64.f32",
    }


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    """A launcher, in place of CuPy's, that runs the kernels under AddressSanitizer."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    program = tmp_path_factory.mktemp("emulator") / "emulator"
    flags = "-std=c++20 -O1 -g -pthread -ffp-contract=off -fsanitize=address,undefined -fno-sanitize-recover=all"
    source = Path(__file__).with_name("emulator.cpp")
    subprocess.run(["g++", *flags.split(), f"-I{cuda.SOURCE.parent}", source, "-o", program], check=True)
    with subprocess.Popen(
        [program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={"ASAN_OPTIONS": "detect_leaks=0"}
    ) as process:

        def launch(name, grid, shared_bytes, arguments):
            process.stdin.write(struct.pack("3q", name == "add_decoded", grid, shared_bytes))
            buffers = []
            for value in arguments:
                if isinstance(value, torch.Tensor):
                    span = 1 + sum(
                        (size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True)
                    )
                    buffers.append(value := value.as_strided([span], [1]).numpy())
                process.stdin.write(
                    struct.pack("q", -1) if value is None else struct.pack("q", value.nbytes) + value.tobytes()
                )
            process.stdin.flush()
            for buffer in buffers:
                buffer[:] = np.frombuffer(process.stdout.read(buffer.nbytes), buffer.dtype, len(buffer))

        yield launch


def test_the_kernels_source_gives_the_references_results(emulated):
    for case in seeded_cases(144, most_blocks=2.5):
        assert_like_reference(cuda.CudaKernels(emulated), *case)


def test_blocks_larger_than_shared_memory_and_more_of_them_than_the_grid(emulated, monkeypatch):
    monkeypatch.setattr(cuda, "SHARED_VALUES", 50)
    monkeypatch.setattr(cuda, "MAX_GRID", 2)
    for kind in ("ties", "normal"):
        assert_like_reference(
            cuda.CudaKernels(emulated), kind, 9000, Format(3, 0.2, 128), "random_rolling", 0.4, True, 1
        )


@pytest.mark.parametrize("topk", [0.01, 0.2])
def test_a_damaged_payload_writes_nothing_out_of_bounds(emulated, topk):
    format = Format(4, topk, 10)
    target = torch.zeros(70)
    payload = torch.full((format.size(70),), 255, dtype=torch.uint8)
    cuda.CudaKernels(emulated).add_decoded(payload, Mask(70, 70), format, 1.0, target)
    assert (target != 0).sum() <= 14


class TestTheStartUpCheck:
    GPU = torch.device("meta")  # Any device but the CPU takes the GPU's way.

    @pytest.fixture(autouse=True)
    def check_on_the_cpu(self, monkeypatch):
        check = kernels.matches_reference
        monkeypatch.setattr(
            kernels, "matches_reference", lambda ours, _, format: check(ours, torch.device("cpu"), format)
        )
        kernels.kernels_for.cache_clear()

    def test_right_kernels_are_used(self, emulated, monkeypatch, caplog):
        monkeypatch.setattr(cuda, "cupy_launcher", lambda device: emulated)
        assert isinstance(kernels.kernels_for(self.GPU, Format(4, 0.2)), cuda.CudaKernels) and not caplog.text

    @pytest.mark.parametrize("broken", ["encode", "add_decoded"])
    def test_wrong_kernels_give_way_to_the_torch_codec(self, emulated, monkeypatch, caplog, broken):
        def launch(name, grid, shared_bytes, arguments):
            emulated(name, grid, shared_bytes, arguments)
            if name == broken:
                arguments[2].view(torch.uint8)[-4] ^= 1

        monkeypatch.setattr(cuda, "cupy_launcher", lambda device: launch)
        assert kernels.kernels_for(self.GPU, Format(4, 0.2)) is reference and "do not match" in caplog.text

    def test_without_cupy_the_torch_codec_is_used_and_that_is_said_once(self, monkeypatch, caplog):
        monkeypatch.setitem(sys.modules, "cupy", None)
        assert [kernels.kernels_for(self.GPU, Format()) for _ in range(2)] == [reference] * 2
        assert caplog.text.count("torch codec") == 1
