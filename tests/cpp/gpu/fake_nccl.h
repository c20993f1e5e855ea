// The double of gpu::Nccl.
#pragma once

#include <map>
#include <memory>

#include "common/gpu/nccl.h"
#include "tests/cpp/gpu/fake_world.h"

namespace zerod::test::fake {

// `contexts` has each GPU of `process`.
std::unique_ptr<gpu::Nccl> NewFakeNccl(World& world, const Process& process,
                                       std::map<const gpu::Gpu*, Context*> contexts);

}  // namespace zerod::test::fake
