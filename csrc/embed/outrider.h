/* Outrider's C interface. It hosts the Python runtime in the calling process.
 *
 * Any function may be called from any thread, with or without the GIL. None aborts, throws, prints or installs a
 * signal handler. Text is UTF-8. Inputs are copied before a call returns. Destroy every engine before exiting.
 *
 * Set `struct_size` to sizeof the struct. Structs only ever grow at the end, so a host keeps working with later
 * libraries of the same OUTRIDER_ABI_VERSION.
 */
#ifndef OUTRIDER_H
#define OUTRIDER_H

#include <stddef.h>
#include <stdint.h>

#define OUTRIDER_ABI_VERSION 1
#define OUTRIDER_ANY_REQUEST 0
#define OUTRIDER_WAIT_FOREVER (-1)
#define OUTRIDER_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef struct outrider_engine outrider_engine;

typedef enum outrider_status {
  OUTRIDER_OK = 0,
  OUTRIDER_INVALID = 1,       /* a bad argument, option, model or request; the engine stays usable */
  OUTRIDER_QUEUE_FULL = 2,    /* submit again once a request has finished */
  OUTRIDER_ENGINE_FAILED = 3, /* the engine cannot go on; destroy it */
  OUTRIDER_UNAVAILABLE = 4,   /* Python or the package cannot be loaded; or this process forked after using them */
  OUTRIDER_INTERNAL = 5       /* anything else, such as a lack of memory, or logits that are NaN */
} outrider_status;

typedef struct outrider_request {
  size_t struct_size;
  uint64_t id;              /* the host's choice: not 0, and not in use until its last event has been taken */
  const char* json;         /* an input row of `runtime.generate`; with token_ids it has no prompt, and may be NULL */
  const int32_t* token_ids; /* the prompt, or NULL */
  size_t token_count;
} outrider_request;

/* What is new in one sample of one request. No string is NULL. */
typedef struct outrider_event {
  size_t struct_size;
  uint64_t request;
  int32_t sample;
  int32_t last;             /* 1 in exactly one event of each request, after which it has no more */
  outrider_status status;   /* if not OUTRIDER_OK, the request has failed and `error` says why */
  const int32_t* token_ids;
  size_t token_count;
  const char* text;         /* whole characters; it can hold NUL, and also ends with one */
  size_t text_size;
  const char* finish_reason; /* "" until the sample ends, then "stop", "length", "abort" or "error" */
  const char* json;          /* the same as an output row of `runtime.generate`, with any logprobs and metadata */
  const char* error;
} outrider_event;

/* The OUTRIDER_ABI_VERSION that the library was built with. */
OUTRIDER_API uint32_t outrider_abi_version(void);

/* Why this thread's latest failed call failed. Valid until its next failure. */
OUTRIDER_API const char* outrider_last_error(void);

/* Loads a model. The JSON object holds the keywords of `LLM`, and optionally "max_requests": how many requests may be
 * unfinished at once (1024). On failure `*engine` is NULL. */
OUTRIDER_API outrider_status outrider_create(const char* options_json, outrider_engine** engine);

/* Checks and queues a request. One that is refused gives no events. A field of its JSON that is no setting comes back as
 * metadata, but one that reads as a setting and would have no effect, such as "timeout", is OUTRIDER_INVALID. */
OUTRIDER_API outrider_status outrider_submit(outrider_engine* engine, const outrider_request* request);

/* Takes up to `capacity` events of one request, or of OUTRIDER_ANY_REQUEST. Each event is given once, in its request's
 * order. Waits up to `timeout_ms` for the first, and sets `*count` to 0 if none came. Only events[0].struct_size need
 * be set. The events' pointers are valid until this thread calls this function again, or ends. */
OUTRIDER_API outrider_status outrider_next_events(outrider_engine* engine, uint64_t request, int32_t timeout_ms,
                                                  outrider_event* events, size_t capacity, size_t* count);

/* A descriptor that is readable while there are events to take, or the engine has failed. Only poll it: the engine
 * reads it and closes it. */
OUTRIDER_API outrider_status outrider_event_fd(outrider_engine* engine, int* fd);

/* Ends a request where it is; it still gets a last event. An unknown or finished id is ignored. */
OUTRIDER_API outrider_status outrider_cancel(outrider_engine* engine, uint64_t request);

/* The statistics, as a JSON object. Valid until this thread calls this function again, or ends. */
OUTRIDER_API outrider_status outrider_stats(outrider_engine* engine, const char** json);

/* The live figures, as a JSON list of counters, gauges and histograms. Valid until this thread calls this function
 * again, or ends. */
OUTRIDER_API outrider_status outrider_metrics(outrider_engine* engine, const char** json);

/* Frees the model and ends its workers. Threads that are waiting for events get OUTRIDER_ENGINE_FAILED, and later
 * calls OUTRIDER_INVALID. NULL is ignored. Python stays loaded, for the next engine. */
OUTRIDER_API outrider_status outrider_destroy(outrider_engine* engine);

#ifdef __cplusplus
}
#endif
#endif
