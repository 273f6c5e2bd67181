// Our declarations of the driver's interface, beside the toolkit's.

#include <gtest/gtest.h>

#include <map>
#include <string>
#include <type_traits>

#include "memory/cuda/api.hpp"

namespace ours = tensord::memory::cuda;

// Before cuda.h makes macros of some of these names.
#define VALUE_OF(name, value) {#name, ours::name},
const std::map<std::string, unsigned> kOurConstants{TENSORD_CUDA_CONSTANTS(VALUE_OF)};

#include <cuda.h>

namespace {

// How a value is passed: its size, and for a pointer the shape of what it points to. Handles point to nothing.
template <class Type>
std::string shape_of() {
  if constexpr (std::is_pointer_v<Type>) {
    return "*" + shape_of<std::remove_pointer_t<Type>>();
  } else if constexpr (requires { sizeof(Type); }) {
    return (std::is_const_v<Type> ? "const " : "") + std::to_string(sizeof(Type));
  } else {
    return "";
  }
}

template <class Result, class... Parameters>
std::string shape_of(Result (* /*function*/)(Parameters...)) {
  return (shape_of<Result>() + ... + (", " + shape_of<Parameters>()));
}

TEST(CudaApi, ConstantsHaveTheToolkitsValues) {
#define SAME_VALUE(name, value) EXPECT_EQ(kOurConstants.at(#name), static_cast<unsigned>(name)) << #name;
  TENSORD_CUDA_CONSTANTS(SAME_VALUE)
  EXPECT_EQ(reinterpret_cast<CUstream>(ours::kLegacyStream), CU_STREAM_LEGACY);
  EXPECT_EQ(reinterpret_cast<CUstream>(ours::kPerThreadStream), CU_STREAM_PER_THREAD);
}

TEST(CudaApi, FunctionsTakeWhatTheToolkitDeclares) {
  const ours::Driver driver;
#define SAME_SHAPE(name, ...) EXPECT_EQ(shape_of(driver.name), shape_of(decltype(&::name){})) << #name;
  TENSORD_CUDA_FUNCTIONS(SAME_SHAPE)
#if CUDA_VERSION >= 12050
  TENSORD_CUDA_NEWER_FUNCTIONS(SAME_SHAPE)
#endif
}

TEST(CudaApi, StructsHaveTheToolkitsLayout) {
#define SAME_PLACE(type, field)                                    \
  EXPECT_EQ(offsetof(ours::type, field), offsetof(::type, field)); \
  EXPECT_EQ(sizeof(std::declval<ours::type>().field), sizeof(std::declval<::type>().field)) << #field
  SAME_PLACE(CUuuid, bytes);
  SAME_PLACE(CUmemAccessDesc, location.type);
  SAME_PLACE(CUmemAccessDesc, location.id);
  SAME_PLACE(CUmemAccessDesc, flags);
  SAME_PLACE(CUmemAllocationProp, type);
  SAME_PLACE(CUmemAllocationProp, requestedHandleTypes);
  SAME_PLACE(CUmemAllocationProp, location);
  SAME_PLACE(CUmemAllocationProp, allocFlags.gpuDirectRDMACapable);
  SAME_PLACE(CUDA_MEMCPY2D, srcMemoryType);
  SAME_PLACE(CUDA_MEMCPY2D, srcHost);
  SAME_PLACE(CUDA_MEMCPY2D, srcDevice);
  SAME_PLACE(CUDA_MEMCPY2D, srcPitch);
  SAME_PLACE(CUDA_MEMCPY2D, dstMemoryType);
  SAME_PLACE(CUDA_MEMCPY2D, dstHost);
  SAME_PLACE(CUDA_MEMCPY2D, dstDevice);
  SAME_PLACE(CUDA_MEMCPY2D, dstPitch);
  SAME_PLACE(CUDA_MEMCPY2D, WidthInBytes);
  SAME_PLACE(CUDA_MEMCPY2D, Height);
}

}  // namespace
