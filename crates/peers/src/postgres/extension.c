/* Loops PostgreSQL's own latch, log and pool functions inside a backend.
 *
 * A backend maps the harness's board and obeys it as the harness's own clients do: it lines up,
 * looks at the phase after every operation, and looks at the time once in a stride. */

#include "postgres.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "access/relation.h"
#include "access/xlog.h"
#include "access/xloginsert.h"
#include "catalog/pg_control.h"
#include "fmgr.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "storage/ipc.h"
#include "storage/lwlock.h"
#include "storage/shmem.h"
#include "utils/builtins.h"

PG_MODULE_MAGIC;

/* `Clock` and its phases, from the harness's board.rs. */
enum { WAKING = 1, WARMING, MEASURING, STOPPED };

typedef struct {
    _Atomic uint32 phase, clients, ready, awake;
    _Atomic uint64 warm_up, duration, woke, began, ended;
} Clock;

typedef struct {
    LWLock lock;
    uint64 counter;
} Guarded;

static Guarded *guarded;

static void request_memory(void)
{
    RequestAddinShmemSpace(PG_CACHE_LINE_SIZE);
}

static void set_up_memory(void)
{
    bool found;
    guarded = ShmemInitStruct("bench latch", PG_CACHE_LINE_SIZE, &found);
    if (!found) {
        /* A new tranche needs only a name to show in statistics; any built-in one will do. */
        LWLockInitialize(&guarded->lock, LWTRANCHE_BUFFER_CONTENT);
        guarded->counter = 0;
    }
}

void _PG_init(void)
{
    shmem_request_hook = request_memory;
    shmem_startup_hook = set_up_memory;
}

static uint64 nanos(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64)time.tv_sec * 1000000000 + time.tv_nsec;
}

/* The harness's random.rs. */
static inline uint64 mix(uint64 x)
{
    x += UINT64CONST(0x9e3779b97f4a7c15);
    x = (x ^ x >> 30) * UINT64CONST(0xbf58476d1ce4e5b9);
    x = (x ^ x >> 27) * UINT64CONST(0x94d049bb133111eb);
    return x ^ x >> 31;
}

static inline uint64 below(uint64 random, uint64 bound)
{
    return ((unsigned __int128)random * bound) >> 64;
}

static void enter(Clock *clock, uint32 phase, _Atomic uint64 *time)
{
    uint64 unset = 0;
    uint32 before = phase - 1;
    atomic_compare_exchange_strong(time, &unset, nanos());
    atomic_compare_exchange_strong(&clock->phase, &before, phase);
}

static Clock *line_up(text *board)
{
    int file = open(text_to_cstring(board), O_RDWR);
    Clock *clock = mmap(NULL, sizeof(Clock), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (clock == MAP_FAILED)
        elog(ERROR, "cannot map the board: %m");
    close(file);

    clock->ready++;
    while (clock->phase < WAKING)
        syscall(SYS_futex, &clock->phase, FUTEX_WAIT, 0, NULL);
    if (++clock->awake == clock->clients)
        enter(clock, WARMING, &clock->woke);
    while (clock->phase == WAKING)
        sched_yield();
    return clock;
}

typedef void (*Operation)(void *state, uint64 random);

/* Inlined with its operation. Returns "done counted tally". */
static pg_attribute_always_inline Datum
run(FunctionCallInfo fcinfo, uint64 stride, Operation operation, void *state, const uint64 *tally)
{
    Clock *clock = line_up(PG_GETARG_TEXT_PP(0));
    uint64 seed = PG_GETARG_INT64(1), done = 0, counted = 0;
    uint32 phase;

    while ((phase = clock->phase) != STOPPED) {
        uint64 first = done;
        uint32 last;
        do
            operation(state, seed + done++);
        while (done - first < stride &&
               atomic_load_explicit(&clock->phase, memory_order_relaxed) == phase);

        last = clock->phase;
        counted += (phase == MEASURING ? done - first - 1 : 0) + (last == MEASURING);
        if (last == WARMING && nanos() >= clock->woke + clock->warm_up)
            enter(clock, MEASURING, &clock->began);
        if (last == MEASURING && nanos() >= clock->began + clock->duration)
            enter(clock, STOPPED, &clock->ended);
        CHECK_FOR_INTERRUPTS();
    }
    munmap(clock, sizeof(Clock));
    PG_RETURN_TEXT_P(cstring_to_text(psprintf(UINT64_FORMAT " " UINT64_FORMAT " " UINT64_FORMAT,
                                              done, counted, tally ? *tally : 0)));
}

typedef struct {
    uint64 readers, adds;
} LatchState;

static pg_attribute_always_inline void latch_once(void *state, uint64 number)
{
    LatchState *latch = state;
    if (latch->readers > 0 && below(mix(number), 100) < latch->readers) {
        LWLockAcquire(&guarded->lock, LW_SHARED);
        (void)*(volatile uint64 *)&guarded->counter;
    } else {
        LWLockAcquire(&guarded->lock, LW_EXCLUSIVE);
        guarded->counter++;
        latch->adds++;
    }
    LWLockRelease(&guarded->lock);
}

/* bench_latch(board, seed, percent of readers) */
PG_FUNCTION_INFO_V1(bench_latch);
Datum bench_latch(PG_FUNCTION_ARGS)
{
    LatchState latch = {.readers = PG_GETARG_INT64(2)};
    return run(fcinfo, 2048, latch_once, &latch, &latch.adds);
}

PG_FUNCTION_INFO_V1(bench_counter);
Datum bench_counter(PG_FUNCTION_ARGS)
{
    PG_RETURN_INT64(guarded->counter);
}

typedef struct {
    uint64 *record;
    uint32 size;
    bool synced;
} LogState;

static pg_attribute_always_inline void log_once(void *state, uint64 number)
{
    LogState *log = state;
    XLogRecPtr end;
    log->record[0] = number;
    XLogBeginInsert();
    XLogRegisterData(log->record, log->size);
    end = XLogInsert(RM_XLOG_ID, XLOG_NOOP);
    if (log->synced)
        XLogFlush(end);
}

/* Made in the postmaster, so that backends share its pages as the harness's clients do. */
static uint64 template[(1 << 20) / sizeof(uint64)];

static __attribute__((constructor)) void fill_template(void)
{
    for (size_t word = 0; word < lengthof(template); word++)
        template[word] = mix(word);
}

static LogState log_state(uint64 size, bool synced)
{
    if (size > sizeof(template))
        elog(ERROR, "a record has at most %zu bytes", sizeof(template));
    return (LogState){.record = template, .size = size, .synced = synced};
}

/* bench_log(board, seed, size, whether to sync each record) */
PG_FUNCTION_INFO_V1(bench_log);
Datum bench_log(PG_FUNCTION_ARGS)
{
    LogState log = log_state(PG_GETARG_INT64(2), PG_GETARG_INT64(3));
    return run(fcinfo, log.synced ? 1 : Max(4096 / log.size, 1), log_once, &log, NULL);
}

/* bench_fill_log(mebibytes) */
PG_FUNCTION_INFO_V1(bench_fill_log);
Datum bench_fill_log(PG_FUNCTION_ARGS)
{
    LogState log = log_state(1 << 20, false);
    for (int64 count = 0; count < PG_GETARG_INT64(0); count++)
        log_once(&log, count);
    PG_RETURN_INT64(0);
}

typedef struct {
    Relation table;
    uint64 pages;
} PoolState;

static pg_attribute_always_inline void read_page(Relation table, BlockNumber block)
{
    Buffer buffer = ReadBuffer(table, block);
    LockBuffer(buffer, BUFFER_LOCK_SHARE);
    if (PageGetMaxOffsetNumber(BufferGetPage(buffer)) != 1)
        elog(ERROR, "page %u does not hold its one row", block);
    UnlockReleaseBuffer(buffer);
}

static pg_attribute_always_inline void pool_once(void *state, uint64 number)
{
    PoolState *pool = state;
    read_page(pool->table, below(mix(number), pool->pages));
}

/* bench_pool(board, seed, table, pages, reads before the start) */
PG_FUNCTION_INFO_V1(bench_pool);
Datum bench_pool(PG_FUNCTION_ARGS)
{
    PoolState pool = {relation_open(PG_GETARG_OID(2), AccessShareLock), PG_GETARG_INT64(3)};
    Datum result;
    for (int64 number = 0; number < PG_GETARG_INT64(4); number++)
        pool_once(&pool, ~PG_GETARG_INT64(1) + number);
    result = run(fcinfo, pool.pages <= (uint64)NBuffers ? 512 : 16, pool_once, &pool, NULL);
    relation_close(pool.table, AccessShareLock);
    return result;
}

/* bench_fill_pool(table, pages) */
PG_FUNCTION_INFO_V1(bench_fill_pool);
Datum bench_fill_pool(PG_FUNCTION_ARGS)
{
    Relation table = relation_open(PG_GETARG_OID(0), AccessShareLock);
    for (int64 block = 0; block < Min(PG_GETARG_INT64(1), NBuffers); block++)
        read_page(table, block);
    relation_close(table, AccessShareLock);
    PG_RETURN_INT64(0);
}
