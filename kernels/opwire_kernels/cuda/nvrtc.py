"""Compiles CUDA C. This needs no GPU and no driver.

CuPy's own compiler is bypassed because it always flushes float32 subnormals to zero.
"""

from cupy.cuda import nvrtc

from opwire_kernels import cache

# Without fused multiply-adds, formulas round as they are written, and as on the CPU.
_OPTIONS = ("--std=c++17", "--ftz=false", "--fmad=false")


def compile_source(source: str, capability: int) -> bytes:
    """Machine code for a compute capability such as 90, or PTX if NVRTC predates that GPU."""
    known = nvrtc.getSupportedArchs()
    native = capability in known
    older = max((arch for arch in known if arch <= capability), default=capability)
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        target = f"sm_{capability}" if native else f"compute_{older}"
        nvrtc.compileProgram(program, (*_OPTIONS, f"--gpu-architecture={target}"))
        return bytes(nvrtc.getCUBIN(program) if native else nvrtc.getPTX(program))
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"NVRTC failed: {error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def compiled(source: str, capability: int) -> bytes:
    """`compile_source`, cached on disk."""
    key = cache.digest(source, str(capability), str(nvrtc.getVersion()), *_OPTIONS)
    if (code := cache.read(key)) is None:
        cache.write(key, code := compile_source(source, capability))
    return code
