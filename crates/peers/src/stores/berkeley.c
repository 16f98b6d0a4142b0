/* Berkeley DB's methods are pointers in its structs; this gives Rust plain functions for them.
 * Each returns Berkeley DB's own code. Keys and values have the workloads' fixed sizes. */

#include <db.h>
#include <stddef.h>

enum { KEY_SIZE = 16, VALUE_SIZE = 100 };

#define TRY(call) do { int code = (call); if (code != 0) return code; } while (0)
#define BYTES(pointer, length) \
    (&(DBT){.data = (void *)(pointer), .size = (length), .ulen = (length), .flags = DB_DBT_USERMEM})

int shim_open(const char *home, const char *files, size_t cache, int durable, int first,
              DB_ENV **env_out, DB **db_out)
{
    TRY(db_env_create(env_out, 0));
    DB_ENV *env = *env_out;
    TRY(env->set_data_dir(env, files));
    TRY(env->set_lg_dir(env, files));
    TRY(env->set_cachesize(env, cache >> 30, cache & ((1 << 30) - 1), 1));
    TRY(env->set_lg_bsize(env, 16 << 20));
    TRY(env->set_lg_max(env, 64 << 20));
    TRY(env->set_tx_max(env, 8192));
    TRY(env->set_lk_max_lockers(env, 20000));
    TRY(env->set_lk_max_locks(env, 100000));
    TRY(env->set_lk_max_objects(env, 100000));
    TRY(env->set_lk_detect(env, DB_LOCK_DEFAULT));
    TRY(env->log_set_config(env, DB_LOG_AUTO_REMOVE | DB_LOG_ZERO, 1));
    TRY(env->set_flags(env, DB_TXN_WRITE_NOSYNC, !durable));
    u_int32_t flags = DB_INIT_LOCK | DB_INIT_LOG | DB_INIT_MPOOL | DB_INIT_TXN | DB_THREAD;
    TRY(env->open(env, home, flags | (first ? DB_CREATE | DB_RECOVER : 0), 0600));
    TRY(db_create(db_out, env, 0));
    flags = DB_AUTO_COMMIT | DB_THREAD | (first ? DB_CREATE : 0);
    return (*db_out)->open(*db_out, NULL, "data.db", NULL, DB_BTREE, flags, 0600);
}

int shim_close(DB_ENV *env, DB *db)
{
    TRY(db->close(db, DB_NOSYNC));
    return env->close(env, 0);
}

/* Checkpoints if at least this much log has been written since the last time. */
int shim_checkpoint(DB_ENV *env, u_int32_t kilobytes)
{
    return env->txn_checkpoint(env, kilobytes, 0, 0);
}

int shim_begin(DB_ENV *env, DB_TXN **txn) { return env->txn_begin(env, NULL, txn, 0); }
int shim_commit(DB_TXN *txn) { return txn->commit(txn, 0); }
int shim_abort(DB_TXN *txn) { return txn->abort(txn); }

int shim_get(DB *db, DB_TXN *txn, const void *key, void *value)
{
    return db->get(db, txn, BYTES(key, KEY_SIZE), BYTES(value, VALUE_SIZE), txn ? DB_RMW : 0);
}

int shim_put(DB *db, DB_TXN *txn, const void *key, const void *value)
{
    return db->put(db, txn, BYTES(key, KEY_SIZE), BYTES(value, VALUE_SIZE), 0);
}

int shim_cursor(DB *db, DBC **cursor) { return db->cursor(db, NULL, cursor, 0); }
int shim_cursor_close(DBC *cursor) { return cursor->close(cursor); }

int shim_cursor_get(DBC *cursor, int first, void *key, void *value)
{
    u_int32_t step = first ? DB_SET_RANGE : DB_NEXT;
    return cursor->get(cursor, BYTES(key, KEY_SIZE), BYTES(value, VALUE_SIZE), step);
}

const int SHIM_NOT_FOUND = DB_NOTFOUND;
const int SHIM_DEADLOCK = DB_LOCK_DEADLOCK;
