// A fallible function of the shim returns null, or the text of the exception that it caught. That
// text belongs to the calling thread and lasts until the thread's next failure.

#pragma once

#include <c10/util/Exception.h>

#include <string>
#include <vector>

template <typename Body>
const char* guarded(Body&& body) noexcept {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  } catch (...) {
    message = "an unknown C++ exception";
  }
  return message.c_str();
}

// Copies of the objects that Rust has listed by their addresses.
template <typename T>
std::vector<T> gather(const T* const* items, size_t count) {
  std::vector<T> gathered;
  gathered.reserve(count);
  for (size_t i = 0; i < count; ++i) gathered.push_back(*items[i]);
  return gathered;
}
