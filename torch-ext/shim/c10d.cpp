// libtorch's distributed layer: the rendezvous store, Gloo, and transfers over any backend.

#include "c10d.h"

#include <c10/util/Logging.h>
#include <c10/util/ScopeExit.h>
#include <torch/headeronly/version.h>

#include <cstdlib>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace {

bool is_gloo(const Backend* backend) {
  return backend->inner->getBackendName() == c10d::GLOO_BACKEND_NAME;
}

template <typename Start>
void run(Backend* backend, const at::Tensor* tensor, Start&& start) {
  std::vector<at::Tensor> tensors{*tensor};
  std::unique_lock lock(backend->mutex);
  TORCH_CHECK(!backend->aborted, "the transfer was aborted");
#if TORCH_VERSION_MINOR > 11
  // This NCCL backend does not take its GPU from the first tensor by itself.
  if (tensor->is_cuda() && !backend->inner->getBoundDeviceId()) backend->inner->setBoundDeviceId(tensor->device());
#endif
  c10::intrusive_ptr<c10d::Work> work = start(tensors);
  backend->running.insert(work.get());
  auto forget = c10::make_scope_exit([&] {
    lock.lock();
    backend->running.erase(work.get());
  });
  lock.unlock();
  // Without a limit, Gloo takes the one that it had for connecting. With one, NCCL blocks the host.
  TORCH_CHECK(work->wait(is_gloo(backend) ? kNever : kNoTimeout), "the transfer was aborted");
}

// Gloo cannot abort a collective. But a receive that times out closes all connections, which fails it.
void disconnect(Backend* backend) {
  auto& gloo = static_cast<c10d::ProcessGroupGloo&>(*backend->inner);
  std::vector<at::Tensor> nothing{at::empty({1})};
  // A tag chooses among the network interfaces.
  for (size_t tag = 0; tag < gloo.getOptions()->devices.size(); ++tag) {
    for (int peer = 0; peer < gloo.getSize(); ++peer) {
      try {
        if (peer != gloo.getRank()) gloo.recv(nothing, peer, tag)->wait(std::chrono::milliseconds(1));
      } catch (const std::exception&) {
        // It has timed out, or that connection was closed already.
      }
    }
  }
}

}  // namespace

extern "C" {

// With a `listener` of 0 or more, this process serves the store on that socket.
const char* baton_store_open(const char* host, uint16_t port, int listener, int64_t milliseconds,
                             Store** out) {
  return guarded([&] {
    // c10d logs each failure, with a C++ stack, before it throws the error that we report.
    if (!std::getenv("TORCH_CPP_LOG_LEVEL")) FLAGS_caffe2_log_level = c10::GLOG_FATAL;
    c10d::TCPStoreOptions options;
    options.port = port;
    options.isServer = listener >= 0;
    if (options.isServer) options.masterListenFd = listener;
    options.waitWorkers = false;
    options.timeout = std::chrono::milliseconds(milliseconds);
    *out = new Store{c10::make_intrusive<c10d::TCPStore>(host, options)};
  });
}

void baton_store_free(Store* store) { delete store; }

const char* baton_store_set(const Store* store, const char* key, uint64_t value) {
  return guarded([&] { store->inner->set(key, std::to_string(value)); });
}

const char* baton_store_get(const Store* store, const char* key, bool* found, uint64_t* value) {
  return guarded([&] {
    if ((*found = store->inner->check({key}))) *value = std::stoull(store->inner->get_to_str(key));
  });
}

// `address` is the local one to listen on, or null for libtorch's choice.
const char* baton_gloo_new(const Store* store, const char* prefix, int rank, int size,
                           const char* address, Backend** out) {
  return guarded([&] {
    using Gloo = c10d::ProcessGroupGloo;
    auto timeout = store->inner->getTimeout();
    auto options = address ? Gloo::Options::create(timeout) : Gloo::Options::create_default(timeout);
    if (address) options->devices.push_back(Gloo::createDeviceForHostname(address));
    options->threads = 1;
    *out = new Backend(c10::make_intrusive<Gloo>(store->apart(prefix), rank, size, options));
  });
}

void baton_backend_free(Backend* backend) { delete backend; }

const char* baton_backend_send(Backend* backend, const at::Tensor* tensor, int to) {
  return guarded([&] {
    run(backend, tensor, [&](auto& tensors) { return backend->inner->send(tensors, to, 0); });
  });
}

const char* baton_backend_receive(Backend* backend, const at::Tensor* tensor, int from) {
  return guarded([&] {
    run(backend, tensor, [&](auto& tensors) { return backend->inner->recv(tensors, from, 0); });
  });
}

const char* baton_backend_all_to_all(Backend* backend, const at::Tensor* from, const at::Tensor* to) {
  return guarded([&] {
    run(backend, from, [&](auto& tensors) {
      at::Tensor output = *to;
      std::vector<int64_t> equal_parts;
      c10d::AllToAllOptions options;
      options.timeout = kNever;
      try {
        return backend->inner->alltoall_base(output, tensors[0], equal_parts, equal_parts, options);
      } catch (const std::exception& error) {
        // Here alone, libtorch gives only the kind of NCCL's error.
        bool is_of_nccl = backend->last_error && std::string_view(error.what()).rfind("NCCL Error", 0) == 0;
        if (is_of_nccl) throw std::runtime_error(backend->last_error());
        throw;
      }
    });
  });
}

const char* baton_backend_check(Backend* backend) {
  return guarded([&] {
    if (!backend->last_error || backend->inner->getError() == c10d::ErrorType::SUCCESS) return;
    throw std::runtime_error(backend->last_error());
  });
}

const char* baton_backend_abort(Backend* backend) {
  return guarded([&] {
    if (backend->aborted.exchange(true)) return;
    // Without the lock, which an operation holds for as long as it waits for its communicator.
    if (!is_gloo(backend)) return backend->inner->abort();
    std::lock_guard lock(backend->mutex);
    for (c10d::Work* work : backend->running) {
      c10d::isP2POp(work->retrieveOpType()) ? work->abort() : disconnect(backend);
    }
  });
}
}
