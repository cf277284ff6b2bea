// The C functions only carry values across. runtime/api/server/c_bridge.py holds the engines and makes the decisions.
#include "interpreter.h"  // Python.h must come first

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

namespace {

using embed::Failure;
using embed::python;

// The structs' sizes in the first version. They stay as they are when fields are added.
constexpr size_t kFirstRequestSize = offsetof(outrider_request, token_count) + sizeof(size_t);
constexpr size_t kFirstEventSize = offsetof(outrider_event, error) + sizeof(const char*);

thread_local char last_error[2048];  // fixed, so that reporting a failure cannot fail

void require(bool condition, const char* message) {
  if (!condition) throw Failure(OUTRIDER_INVALID, message);
}

template <class Body>
outrider_status guarded(Body body) {
  try {
    body();
    return OUTRIDER_OK;
  } catch (const std::exception& error) {
    std::snprintf(last_error, sizeof last_error, "%s", error.what());
    const auto* failure = dynamic_cast<const Failure*>(&error);
    return failure ? failure->status : OUTRIDER_INTERNAL;
  }
}

struct Release {
  void operator()(PyObject* object) const { python().Py_DecRef(object); }
};
using Object = std::unique_ptr<PyObject, Release>;

[[noreturn]] void throw_python_error(outrider_status status, const std::string& context) {
  PyObject *type, *value, *traceback;
  python().PyErr_Fetch(&type, &value, &traceback);
  python().PyErr_NormalizeException(&type, &value, &traceback);
  const Object owned[] = {Object(type), Object(value), Object(traceback)};
  const Object repr(python().PyObject_Repr(value));
  const char* text = repr ? python().PyUnicode_AsUTF8(repr.get()) : nullptr;
  python().PyErr_Clear();
  throw Failure(status, context + ": " + (text ? text : "an unknown error"));
}

Object own(PyObject* object, outrider_status status = OUTRIDER_INTERNAL, const char* context = "Python failed") {
  if (!object) throw_python_error(status, context);
  return Object(object);
}

template <class... Outputs>
void unpack(PyObject* value, const char* format, Outputs*... outputs) {
  if (!python().PyArg_Parse(value, format, outputs...)) throw_python_error(OUTRIDER_INTERNAL, "an unexpected result");
}

class Gil {
 public:
  Gil() {
    static const pid_t owner = getpid();  // In a forked child, the GIL may be held by a thread that is not there.
    if (getpid() != owner) throw Failure(OUTRIDER_UNAVAILABLE, "Outrider cannot be used after a fork; exec first");
    if (!python().Py_IsInitialized()) throw Failure(OUTRIDER_UNAVAILABLE, "the host has finalised Python");
    state_ = python().PyGILState_Ensure();
  }
  Gil(const Gil&) = delete;
  ~Gil() { python().PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

Object import(const char* name) {
  return own(python().PyImport_ImportModule(name), OUTRIDER_UNAVAILABLE, "cannot import Outrider");
}

// A host's own Python may not have this package on its path. It goes last, so the host's packages keep precedence.
PyObject* import_python_half() {
  const auto& py = python();
  if (!Object(py.PyImport_ImportModule("runtime"))) {
    py.PyErr_Clear();
    const Object folder = own(py.PyUnicode_DecodeFSDefault(embed::package_parent().c_str()));
    own(py.PyObject_CallMethod(import("site").get(), "addsitedir", "O", folder.get()));
  }
  return import("runtime.api.server.c_bridge").release();
}

// One call of `c_bridge.call`. It holds the GIL, and with it the result, for as long as it lives.
class Call {
 public:
  template <class... Arguments>
  Call(const char* name, outrider_engine* engine, const char* format, Arguments... arguments) {
    static PyObject* module = nullptr;  // guarded by the GIL
    if (!module) module = import_python_half();
    const Object values = own(python().Py_BuildValue(format, arguments...));
    const auto handle = static_cast<unsigned long long>(reinterpret_cast<uintptr_t>(engine));
    reply_ = own(python().PyObject_CallMethod(module, "call", "sKO", name, handle, values.get()));
    int status;
    const char* error;
    unpack(reply_.get(), "(iyO)", &status, &error, &result);
    if (status != OUTRIDER_OK) throw Failure(static_cast<outrider_status>(status), error);
  }

  PyObject* result;

 private:
  Gil gil_;
  Object reply_;
};

struct OwnedEvent {
  explicit OwnedEvent(PyObject* record) {
    const char *token_data, *text_data, *reason_data, *json_data, *error_data;
    Py_ssize_t token_bytes, text_size;
    unpack(record, "(Kiiiy#y#yyy)", &request, &sample, &last, &status, &token_data, &token_bytes, &text_data,
           &text_size, &reason_data, &json_data, &error_data);
    tokens.resize(token_bytes / sizeof(int32_t));
    std::copy_n(token_data, token_bytes, reinterpret_cast<char*>(tokens.data()));
    text.assign(text_data, text_size);
    finish_reason = reason_data;
    json = json_data;
    error = error_data;
  }

  outrider_event view(size_t struct_size) const {
    return {struct_size,  request,     sample, last, static_cast<outrider_status>(status), tokens.data(), tokens.size(),
            text.c_str(), text.size(), finish_reason.c_str(), json.c_str(), error.c_str()};
  }

  unsigned long long request;
  int sample, last, status;
  std::vector<int32_t> tokens;
  std::string text, finish_reason, json, error;
};

// Calls a function that returns JSON. The caller's pointer is to the copy in `kept`.
outrider_status report(const char* name, outrider_engine* engine, std::string& kept, const char** json) {
  return guarded([&] {
    require(json, "json is NULL");
    const Call call(name, engine, "()");
    const char* text;
    unpack(call.result, "s", &text);
    *json = kept.assign(text).c_str();
  });
}

}  // namespace

uint32_t outrider_abi_version(void) { return OUTRIDER_ABI_VERSION; }

const char* outrider_last_error(void) { return last_error; }

// A handle is a number that is never used again, so a stale one is an error and not a crash.
outrider_status outrider_create(const char* options_json, outrider_engine** engine) {
  return guarded([&] {
    require(engine, "engine is NULL");
    *engine = nullptr;
    require(options_json, "options_json is NULL");
    unsigned long long handle;
    unpack(Call("create", nullptr, "(y)", options_json).result, "K", &handle);
    *engine = reinterpret_cast<outrider_engine*>(static_cast<uintptr_t>(handle));
  });
}

outrider_status outrider_submit(outrider_engine* engine, const outrider_request* request) {
  return guarded([&] {
    require(request, "request is NULL");
    require(request->struct_size >= kFirstRequestSize && request->struct_size <= sizeof *request,
            "request->struct_size is not that of an outrider_request that this library knows");
    outrider_request known{};
    std::memcpy(&known, request, request->struct_size);
    require(known.token_ids || !known.token_count, "token_ids is NULL, and token_count is not 0");
    require(known.token_count <= INT32_MAX, "token_count is too large");
    Call("submit", engine, "(Kyy#)", static_cast<unsigned long long>(known.id), known.json ? known.json : "{}",
         reinterpret_cast<const char*>(known.token_ids), static_cast<Py_ssize_t>(known.token_count * sizeof(int32_t)));
  });
}

outrider_status outrider_next_events(outrider_engine* engine, uint64_t request, int32_t timeout_ms,
                                     outrider_event* events, size_t capacity, size_t* count) {
  thread_local std::vector<OwnedEvent> taken;
  return guarded([&] {
    require(count, "count is NULL");
    *count = 0;
    require(events && capacity, "there is no room for events");
    const size_t stride = events->struct_size;
    require(stride >= kFirstEventSize && stride <= sizeof *events,
            "events[0].struct_size is not that of an outrider_event that this library knows");
    const Call call("next_events", engine, "(KiK)", static_cast<unsigned long long>(request), timeout_ms,
                    static_cast<unsigned long long>(capacity));
    taken.clear();
    for (Py_ssize_t i = 0; i < python().PyList_Size(call.result); ++i)
      taken.emplace_back(python().PyList_GetItem(call.result, i));
    for (const OwnedEvent& event : taken) {
      const outrider_event view = event.view(stride);
      std::memcpy(reinterpret_cast<char*>(events) + stride * (*count)++, &view, stride);
    }
  });
}

outrider_status outrider_event_fd(outrider_engine* engine, int* fd) {
  return guarded([&] {
    require(fd, "fd is NULL");
    unpack(Call("event_fd", engine, "()").result, "i", fd);
  });
}

outrider_status outrider_cancel(outrider_engine* engine, uint64_t request) {
  return guarded([&] { Call("cancel", engine, "(K)", static_cast<unsigned long long>(request)); });
}

outrider_status outrider_stats(outrider_engine* engine, const char** json) {
  thread_local std::string stats;
  return report("stats", engine, stats, json);
}

outrider_status outrider_metrics(outrider_engine* engine, const char** json) {
  thread_local std::string metrics;
  return report("metrics", engine, metrics, json);
}

outrider_status outrider_destroy(outrider_engine* engine) {
  return guarded([&] {
    if (engine) Call("destroy", engine, "()");
  });
}
