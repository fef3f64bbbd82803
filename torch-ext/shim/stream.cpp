// A GPU's streams and events, through c10's interface for all devices, which needs no CUDA header.

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "guarded.h"

namespace {

c10::impl::VirtualGuardImpl cuda() { return c10::impl::VirtualGuardImpl(c10::DeviceType::CUDA); }

c10::Device gpu(int64_t index) {
  return {c10::DeviceType::CUDA, static_cast<c10::DeviceIndex>(index)};
}

}  // namespace

extern "C" {

const char* baton_use_gpu(int64_t index) {
  return guarded([&] { cuda().setDevice(gpu(index)); });
}

const char* baton_pinned(const at::Tensor* tensor, at::Tensor** out) {
  return guarded([&] { *out = new at::Tensor(tensor->pin_memory()); });
}

const char* baton_stream_new(int64_t index, int priority, c10::Stream** out) {
  return guarded([&] { *out = new c10::Stream(cuda().getNewStream(gpu(index), priority)); });
}

void baton_stream_free(c10::Stream* stream) { delete stream; }

// Makes the stream the calling thread's on its GPU, and leaves the previous one in its place.
const char* baton_stream_swap(c10::Stream* stream) {
  return guarded([&] { *stream = cuda().exchangeStream(*stream); });
}

const char* baton_event_record(int64_t index, c10::Event** out) {
  return guarded([&] {
    c10::Event event(c10::DeviceType::CUDA);
    event.record(cuda().getStream(gpu(index)));
    *out = new c10::Event(std::move(event));
  });
}

void baton_event_free(c10::Event* event) { delete event; }

const char* baton_event_wait(const c10::Event* event) {
  return guarded([&] { event->synchronize(); });
}

const char* baton_event_await(const c10::Event* event, const at::Tensor* tensor) {
  return guarded([&] {
    if (!tensor->is_cuda()) return event->synchronize();
    c10::Stream stream = cuda().getStream(tensor->device());
    event->block(stream);
    cuda().recordDataPtrOnStream(tensor->storage().data_ptr(), stream);
  });
}
}
