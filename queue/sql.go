package queue

import (
	"fmt"

	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"

	"github.com/spez/spez/internal/dialect"
)

// SQLOptions adds parameters to the statement of [SQL], in this order.
type SQLOptions struct {
	// Group is a string, Attributes a JSON object of strings as text, and DeliverAt a timestamp. Each may be NULL.
	Group, Attributes, DeliverAt bool
}

// SQL returns an INSERT by which a program in any language sends a message in its own transaction. Its parameters are
// @key and @payload, which is bytes, or in the PostgreSQL dialect $1 and $2. The statement will work with every later release.
//
// The next receiver to look turns the row into a message, and skips it if the key is taken by then.
func SQL(d databasepb.DatabaseDialect, name string, opts SQLOptions) (string, error) {
	t, err := tableFor(name)
	if err != nil {
		return "", err
	}
	pick, n := dialect.Dialect(d).Pick, 0
	parameter := func(name, pgType string) string {
		n++
		return pick("@"+name, fmt.Sprintf("$%d::%s", n, pgType))
	}
	fingerprint := func(text string) string { return pick("FARM_FINGERPRINT(", "spanner.farm_fingerprint(") + text + ")" }
	key, payload, epoch := parameter("key", "text"), parameter("payload", "bytea"), pick("TIMESTAMP '1970-01-01T00:00:00Z'", "'1970-01-01T00:00:00Z'::timestamptz")
	columns, size := "key_hash, message_key, payload, state, seq, changed_at, "+formatColumn, "COALESCE(LENGTH("+payload+"), 0)"
	values := fmt.Sprintf("%s, %s, %s, '%s', 0, %s(), TRUE", fingerprint(key), key, payload, incoming, pick("PENDING_COMMIT_TIMESTAMP", "spanner.pending_commit_timestamp"))
	sharded := key
	if opts.Group {
		group := parameter("group_key", "text")
		// A group stays in one shard, where it is in commit order.
		columns, values, sharded = columns+", group_key", values+", "+group, fmt.Sprintf("COALESCE(NULLIF(%s, ''), %s)", group, key)
	}
	columns, values = columns+", shard", fmt.Sprintf("%s, %s & %d", values, fingerprint(sharded), shards-1)
	if opts.Attributes {
		attributes := parameter("attributes", "text")
		columns, values, size = columns+", attributes", values+", "+attributes, size+" + COALESCE(LENGTH("+attributes+"), 0)"
	}
	due := epoch
	if opts.DeliverAt {
		due = fmt.Sprintf("GREATEST(COALESCE(%s, %s), %[2]s)", parameter("deliver_at", "timestamptz"), epoch)
	}
	return fmt.Sprintf("INSERT INTO %s (%s, size, due_at) VALUES (%s, %s, %s)", dialect.Dialect(d).Quote(t.name), columns, values, size, due), nil
}
