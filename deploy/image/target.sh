# The CPU that the image's kernels are compiled for. Numba keys its cache by these two values, and left
# alone it would take them from the build machine. SSE4.2 has the CRC-32C instruction.
case "$(uname -m)" in
  x86_64) export NUMBA_CPU_NAME=x86-64-v2 NUMBA_CPU_FEATURES=+sse4.2 ;;
  *) export NUMBA_CPU_NAME=generic NUMBA_CPU_FEATURES= ;;
esac
