/* Firebird's C interface is macros and descriptors of variable length; this gives Rust plain functions for it.
 * Each returns zero, or Firebird's own code. Keys and values have the workloads' fixed sizes. */

#include <ibase.h>
#include <stdlib.h>
#include <string.h>

enum { KEY_SIZE = 16, VALUE_SIZE = 100, NO_MORE_ROWS = 100, DIALECT = 3 };
enum { GET, PUT, SCAN, STATEMENTS };

struct connection {
    ISC_STATUS_ARRAY status;
    isc_db_handle db;
    isc_tr_handle transaction;
    isc_stmt_handle statements[STATEMENTS];
    /* One describes a key, and the other a key and its value. Both lie in this struct. */
    XSQLDA *key_only, *row;
    char key[KEY_SIZE], value[VALUE_SIZE];
};

#define TRY(call) do { ISC_STATUS code = (call); if (code != 0) return code; } while (0)

static XSQLDA *describe(struct connection *c, short columns)
{
    XSQLDA *area = calloc(1, XSQLDA_LENGTH(2));
    if (area == NULL) abort();
    XSQLVAR *column = area->sqlvar;
    area->version = SQLDA_VERSION1;
    area->sqln = area->sqld = columns;
    /* The subtype is the character set OCTETS. */
    column[0] = (XSQLVAR){.sqltype = SQL_TEXT, .sqlsubtype = 1, .sqllen = KEY_SIZE, .sqldata = c->key};
    column[1] = (XSQLVAR){.sqltype = SQL_TEXT, .sqlsubtype = 1, .sqllen = VALUE_SIZE, .sqldata = c->value};
    return area;
}

struct connection *firebird_new(void)
{
    struct connection *c = calloc(1, sizeof *c);
    if (c == NULL) abort();
    c->key_only = describe(c, 1);
    c->row = describe(c, 2);
    return c;
}

ISC_STATUS firebird_begin(struct connection *c, int writes)
{
    /* A writer waits for a rival's commit, and then overwrites it. */
    const char how[] = {isc_tpb_version3, writes ? isc_tpb_write : isc_tpb_read, isc_tpb_read_committed,
                        writes ? isc_tpb_no_rec_version : isc_tpb_rec_version, isc_tpb_wait};
    return isc_start_transaction(c->status, &c->transaction, 1, &c->db, (int)sizeof how, how);
}

ISC_STATUS firebird_commit(struct connection *c) { return isc_commit_transaction(c->status, &c->transaction); }

ISC_STATUS firebird_roll_back(struct connection *c) { return isc_rollback_transaction(c->status, &c->transaction); }

int firebird_is_conflict(ISC_STATUS code) { return code == isc_deadlock || code == isc_update_conflict; }

/* Forced writes are a setting of the file, so only the first to open it chooses. */
ISC_STATUS firebird_open(struct connection *c, const char *path, int creates, int is_first, int durable)
{
    static const char *const sql[STATEMENTS] = {
        [GET] = "SELECT k, v FROM items WHERE k = ?",
        [PUT] = "UPDATE OR INSERT INTO items (k, v) VALUES (?, ?)",
        [SCAN] = "SELECT k, v FROM items WHERE k >= ? ORDER BY k",
    };
    const char how[] = {isc_dpb_version1, isc_dpb_user_name, 6, 'S', 'Y', 'S', 'D', 'B', 'A',
                        isc_dpb_sql_dialect, 1, DIALECT, isc_dpb_force_write, 1, durable != 0};
    const short length = sizeof how - (is_first ? 0 : 3);
    if (creates) {
        TRY(isc_create_database(c->status, 0, path, &c->db, length, how, 0));
        TRY(firebird_begin(c, 1));
        TRY(isc_dsql_execute_immediate(c->status, &c->db, &c->transaction, 0,
                                       "CREATE TABLE items (k CHAR(16) CHARACTER SET OCTETS NOT NULL PRIMARY KEY,"
                                       " v CHAR(100) CHARACTER SET OCTETS NOT NULL)", DIALECT, NULL));
        TRY(firebird_commit(c));
    } else {
        TRY(isc_attach_database(c->status, 0, path, &c->db, length, how));
    }
    TRY(firebird_begin(c, 0));
    for (int nth = 0; nth < STATEMENTS; nth++) {
        TRY(isc_dsql_allocate_statement(c->status, &c->db, &c->statements[nth]));
        TRY(isc_dsql_prepare(c->status, &c->transaction, &c->statements[nth], 0, sql[nth], DIALECT, NULL));
    }
    return firebird_commit(c);
}

ISC_STATUS firebird_put(struct connection *c, const char *key, const char *value)
{
    memcpy(c->key, key, KEY_SIZE);
    memcpy(c->value, value, VALUE_SIZE);
    return isc_dsql_execute(c->status, &c->transaction, &c->statements[PUT], SQLDA_VERSION1, c->row);
}

/* Opens a cursor on the row of `key`, or with `scans` on all from there on. */
ISC_STATUS firebird_select(struct connection *c, int scans, const char *key)
{
    memcpy(c->key, key, KEY_SIZE);
    return isc_dsql_execute(c->status, &c->transaction, &c->statements[scans ? SCAN : GET], SQLDA_VERSION1, c->key_only);
}

ISC_STATUS firebird_fetch(struct connection *c, int scans, char *key, char *value, int *is_found)
{
    ISC_STATUS code = isc_dsql_fetch(c->status, &c->statements[scans ? SCAN : GET], SQLDA_VERSION1, c->row);
    *is_found = code == 0;
    memcpy(key, c->key, KEY_SIZE);
    memcpy(value, c->value, VALUE_SIZE);
    return code == NO_MORE_ROWS ? 0 : code;
}

ISC_STATUS firebird_end_select(struct connection *c, int scans)
{
    return isc_dsql_free_statement(c->status, &c->statements[scans ? SCAN : GET], DSQL_close);
}

ISC_STATUS firebird_close(struct connection *c) { return isc_detach_database(c->status, &c->db); }

/* The message of the last failure, ended by a zero. */
void firebird_message(struct connection *c, char *text, unsigned size)
{
    const ISC_STATUS *rest = c->status;
    unsigned used = 0;
    while (used + 2 < size && fb_interpret(text + used, size - used - 1, &rest) > 0) {
        used += strlen(text + used);
        text[used++] = ' ';
    }
    text[used] = 0;
}

void firebird_version(char *text) { isc_get_client_version(text); }
