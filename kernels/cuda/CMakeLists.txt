add_library(zerod_cuda_kernels STATIC kernels.cu)
set_target_properties(zerod_cuda_kernels PROPERTIES CUDA_RUNTIME_LIBRARY Static)
target_include_directories(zerod_cuda_kernels SYSTEM INTERFACE
  ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(zerod_cuda_kernels PRIVATE
  # Each operation rounds once, as the scalar reference's do.
  -fmad=false -prec-div=true -prec-sqrt=true -ftz=false
  # Kernels may call the constexpr functions of tasks.h and std::array.
  --expt-relaxed-constexpr
  -Xcompiler=-Wall,-Wextra
  -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
if(ZEROD_WERROR)
  target_compile_options(zerod_cuda_kernels PRIVATE
    --Werror=all-warnings -Xptxas=--warning-as-error)
endif()
