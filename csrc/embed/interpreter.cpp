#include "interpreter.h"

#include <dlfcn.h>
#include <signal.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <string>
#include <vector>

namespace embed {
namespace {

namespace fs = std::filesystem;

constexpr char kVersion[] = Py_STRINGIFY(PY_MAJOR_VERSION) "." Py_STRINGIFY(PY_MINOR_VERSION);

[[noreturn]] void unavailable(const std::string& why) { throw Failure(OUTRIDER_UNAVAILABLE, why); }

// This library's path is resolved at load time, since it can be relative and the host may change directory.
const fs::path library_path = [] {
  Dl_info info;
  std::error_code ignored;
  return dladdr(kVersion, &info) ? fs::canonical(info.dli_fname, ignored) : fs::path();
}();

// Finds the Python to run. Its symlinks are not followed, since its path is what selects a virtual environment.
fs::path find_executable() {
  if (const char* chosen = std::getenv("OUTRIDER_PYTHON"); chosen && *chosen) {
    if (access(chosen, X_OK) != 0) unavailable(std::string("OUTRIDER_PYTHON is not a program: ") + chosen);
    return fs::absolute(chosen);
  }
  const fs::path& parent = package_parent();  // PREFIX/lib/pythonX.Y/site-packages, or a checkout
  std::vector<fs::path> folders{parent / (parent.filename() == "site-packages" ? "../../../bin" : ".venv/bin")};
  std::istringstream path(std::getenv("PATH") ? std::getenv("PATH") : "");
  for (std::string folder; std::getline(path, folder, ':');) folders.push_back(folder);
  const std::string name = std::string("python") + kVersion;
  for (const fs::path& folder : folders)
    if (folder.is_absolute() && access((folder / name).c_str(), X_OK) == 0) return (folder / name).lexically_normal();
  unavailable("cannot find " + name + "; set OUTRIDER_PYTHON to the Python that Outrider is installed in");
}

std::string shell_quoted(const std::string& word) {
  std::string quoted = "'";
  for (char c : word) quoted += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return quoted + "'";
}

// Only a Python itself knows where its library is.
std::string find_libpython(const fs::path& executable) {
  const char* script =
      "import sysconfig; print('{LIBDIR}/libpython{LDVERSION}.so.1.0'.format_map(sysconfig.get_config_vars()))";
  const std::string command = shell_quoted(executable) + " -I -S -c " + shell_quoted(script) + " 2>/dev/null";
  char line[PATH_MAX] = "";
  if (FILE* output = popen(command.c_str(), "re")) {
    while (!std::fgets(line, sizeof line, output) && !std::feof(output) && errno == EINTR) std::clearerr(output);
    pclose(output);
  }
  if (!*line) unavailable(executable.string() + " does not run as Python");
  return std::string(line, std::strcspn(line, "\n"));
}

void* load_libpython(const fs::path& executable) {
  // Extension modules do not link against libpython, and expect its symbols to be global.
  if (void* library = dlopen(find_libpython(executable).c_str(), RTLD_NOW | RTLD_GLOBAL)) return library;
  unavailable(executable.string() + " has no shared libpython, which the C interface needs (" + dlerror() +
              "); install it, or use a Python built with --enable-shared");
}

PythonApi look_up(void* library) {
  const auto find = [library](const char* name) {
    if (void* address = dlsym(library, name)) return address;
    unavailable(std::string("this process's Python has no ") + name + "; Outrider was built for Python " + kVersion);
  };
  PythonApi api;
#define OUTRIDER_FIND(name) api.name = reinterpret_cast<decltype(api.name)>(find(Py_STRINGIFY(name)));
  OUTRIDER_PYTHON_FUNCTIONS(OUTRIDER_FIND)
#undef OUTRIDER_FIND
  const std::string version = api.Py_GetVersion();
  if (version.rfind(std::string(kVersion) + ".", 0) != 0)
    unavailable(std::string("Outrider was built for Python ") + kVersion + ", and this process has " + version);
  return api;
}

// The isolated configurations leave the host's locale, streams and signals alone.
void start(const PythonApi& py, const fs::path& executable) {
  PyPreConfig early;
  py.PyPreConfig_InitIsolatedConfig(&early);
  early.utf8_mode = 1;
  PyStatus status = py.Py_PreInitialize(&early);

  PyConfig config;
  py.PyConfig_InitIsolatedConfig(&config);
  config.isolated = 0;
  config.use_environment = config.user_site_directory = 1;  // so as to find the packages that `executable` finds
  if (!py.PyStatus_Exception(status))
    status = py.PyConfig_SetBytesString(&config, &config.program_name, executable.c_str());

  // Whatever the configuration says, the first import of `signal` takes SIGINT if the host has left it at its default.
  struct sigaction on_interrupt;
  sigaction(SIGINT, nullptr, &on_interrupt);
  if (!py.PyStatus_Exception(status)) status = py.Py_InitializeFromConfig(&config);
  py.PyConfig_Clear(&config);
  if (py.PyStatus_Exception(status))
    unavailable("cannot start " + executable.string() + ": " + (status.err_msg ? status.err_msg : "it asked to exit"));
  py.Py_DecRef(py.PyImport_ImportModule("signal"));
  py.PyErr_Clear();
  sigaction(SIGINT, &on_interrupt, nullptr);
  py.PyEval_SaveThread();
}

// Finds or starts the interpreter without waiting for the GIL, whose holder may be waiting for this to finish.
PythonApi attach() {
  const bool host_has_python = dlsym(RTLD_DEFAULT, "Py_IsInitialized");
  const PythonApi api = look_up(host_has_python ? RTLD_DEFAULT : load_libpython(find_executable()));
  static bool half_started = false;
  if (half_started) unavailable("Python failed to start earlier, and cannot be started again in this process");
  if (!api.Py_IsInitialized()) {
    const fs::path executable = find_executable();
    half_started = true;
    start(api, executable);
  }
  return api;
}

}  // namespace

const PythonApi& python() {
  static const PythonApi api = attach();
  return api;
}

const fs::path& package_parent() {
  static const fs::path parent = library_path.parent_path().parent_path().parent_path();
  return parent;
}

}  // namespace embed
