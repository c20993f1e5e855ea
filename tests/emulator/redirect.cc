// With the linker's --wrap=dlopen, a program takes the emulator for the driver and for NCCL.
// PyTorch, in the same process, keeps its own.
#include <string_view>

extern "C" void* __real_dlopen(const char* path, int flags);

extern "C" void* __wrap_dlopen(const char* path, int flags) {
  const std::string_view name = path == nullptr ? "" : path;
  const bool is_emulated = name == "libcuda.so.1" || name == "libnccl.so.2";
  return __real_dlopen(is_emulated ? "libgpu_emulator.so" : path, flags);
}
