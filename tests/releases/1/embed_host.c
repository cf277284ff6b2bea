/* A C host that makes two engines in turn, and checks that its process is left as it was. With -DOWN_PYTHON it has
 * started a Python of its own, and holds the GIL throughout. */
#ifdef OWN_PYTHON
#include <Python.h>
#endif
#include <locale.h>
#include <outrider.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
  if (!(condition)) exit((fprintf(stderr, "line %d: %s\n", __LINE__, outrider_last_error()), 1))

static void generate(const char* options) {
  outrider_engine* engine;
  CHECK(outrider_create(options, &engine) == OUTRIDER_OK);
  const int32_t prompt[] = {1, 2, 3};
  const outrider_request request = {sizeof request, 7, "{\"seed\": 1, \"max_tokens\": 12}", prompt, 3};
  CHECK(outrider_submit(engine, &request) == OUTRIDER_OK);
  struct pollfd ready = {.events = POLLIN};
  CHECK(outrider_event_fd(engine, &ready.fd) == OUTRIDER_OK);
  outrider_event event = {.struct_size = sizeof event};
  while (!event.last) {
    size_t count;
#ifdef OWN_PYTHON
    const int32_t timeout_ms = OUTRIDER_WAIT_FOREVER;
#else
    const int32_t timeout_ms = 0;
    CHECK(poll(&ready, 1, -1) == 1);
#endif
    CHECK(outrider_next_events(engine, OUTRIDER_ANY_REQUEST, timeout_ms, &event, 1, &count) == OUTRIDER_OK);
    CHECK(count == 1 && event.request == 7 && event.status == OUTRIDER_OK);
    for (size_t i = 0; i < event.token_count; ++i) printf("%d ", event.token_ids[i]);
  }
  puts("");
  CHECK(poll(&ready, 1, 0) == 0);
  CHECK(outrider_destroy(engine) == OUTRIDER_OK);
}

int main(int argc, char** argv) {
  CHECK(argc == 3 && outrider_abi_version() == OUTRIDER_ABI_VERSION);
  signal(SIGINT, SIG_DFL);
  signal(SIGPIPE, SIG_DFL);
#ifdef OWN_PYTHON
  PyConfig config;
  PyConfig_InitPythonConfig(&config);
  PyConfig_SetBytesString(&config, &config.program_name, argv[0]);
  CHECK(!PyStatus_Exception(Py_InitializeFromConfig(&config)));
#endif
  generate(argv[1]);
  generate(argv[2]);
#ifdef OWN_PYTHON
  CHECK(PyRun_SimpleString("import sys; assert sys.executable.endswith('host')") == 0 && Py_FinalizeEx() == 0);
  outrider_engine* engine;
  CHECK(outrider_create(argv[1], &engine) == OUTRIDER_UNAVAILABLE);
#else
  CHECK(signal(SIGINT, SIG_DFL) == SIG_DFL && signal(SIGPIPE, SIG_DFL) == SIG_DFL);
  CHECK(strcmp(setlocale(LC_ALL, NULL), "C") == 0);
#endif
  return 0;
}
