#pragma once

#include <cstddef>
#include <span>

// Device addresses lie in pages that allow no access. Their contents are elsewhere, and only work
// on a stream is given that place.
namespace doubles {

void* allocate_on_device(std::size_t bytes);
void free_on_device(void* start);
bool is_on_device(const void* address);

/// The contents of bytes that must lie within one live allocation.
std::span<std::byte> contents_of(const void* address, std::size_t bytes, const char* call);

/// Replaces each device address in a kernel's argument by that of its contents.
void translate_addresses(void* argument, std::size_t bytes);

void pin(void* start, std::size_t bytes);
void unpin(void* start);
/// Of host bytes, which must be all pinned or all pageable.
bool is_pinned(const void* address, std::size_t bytes);

}  // namespace doubles
