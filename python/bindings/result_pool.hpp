#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

namespace tilewright::python {

// From this size on, malloc often returns memory to the system, which must clear it for the next
// result. That takes longer than most ops do.
inline constexpr std::int64_t kSmallestPooledResult = std::int64_t{4} << 20;

// Memory on huge pages. When the capsule dies, it is kept for a later result of about that size.
nanobind::capsule take_result_memory(std::int64_t bytes, void*& data);

// Gives the idle blocks back to the system. It needs no GIL.
void empty_result_pool();

}  // namespace tilewright::python
