// A fallible function of the shim returns null, or the text of the exception that it caught. That
// text belongs to the calling thread and lasts until the thread's next failure.

#pragma once

#include <c10/util/Exception.h>

#include <string>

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
