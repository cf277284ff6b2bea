// The process's Python interpreter: the host's if it has one, or else the environment's, started on first use.
//
// The library does not link against libpython, whose place is unknown when a wheel is built, and of which a process
// must have only one. It looks up the few functions that it needs.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <filesystem>
#include <stdexcept>

#include "outrider.h"

namespace embed {

struct Failure : std::runtime_error {
  Failure(outrider_status status, const std::string& message) : std::runtime_error(message), status(status) {}
  outrider_status status;
};

#define OUTRIDER_PYTHON_FUNCTIONS(X)                                                                               \
  X(Py_GetVersion) X(Py_IsInitialized) X(PyPreConfig_InitIsolatedConfig) X(Py_PreInitialize)                       \
  X(PyConfig_InitIsolatedConfig) X(PyConfig_SetBytesString) X(PyConfig_Clear) X(Py_InitializeFromConfig)           \
  X(PyStatus_Exception) X(PyEval_SaveThread) X(PyGILState_Ensure) X(PyGILState_Release) X(PyImport_ImportModule)   \
  X(PyObject_CallMethod) X(PyObject_Repr) X(Py_BuildValue) X(PyArg_Parse) X(PyList_Size) X(PyList_GetItem)         \
  X(PyUnicode_AsUTF8) X(PyUnicode_DecodeFSDefault) X(PyErr_Fetch) X(PyErr_NormalizeException) X(PyErr_Clear)       \
  X(Py_DecRef)

struct PythonApi {
#define OUTRIDER_DECLARE(name) decltype(&::name) name;
  OUTRIDER_PYTHON_FUNCTIONS(OUTRIDER_DECLARE)
#undef OUTRIDER_DECLARE
};

// The first call finds or starts the interpreter. It is never finalised, since torch cannot be imported twice.
const PythonApi& python();

// The folder that holds the `runtime` package that this library is part of.
const std::filesystem::path& package_parent();

}  // namespace embed
