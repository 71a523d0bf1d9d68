package store

import (
	"context"
	"fmt"
	"strings"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/queue/internal/claim"
)

// EarlySignalsKept is how long a signal waits for its run to start.
const EarlySignalsKept = 7 * 24 * time.Hour

// SignalFate says what has become of a signal.
type SignalFate string

// The fates.
const (
	SignalTaken   SignalFate = "taken"
	SignalEarly   SignalFate = "early"
	SignalLate    SignalFate = "late"
	SignalRepeats SignalFate = "repeat"
)

// Signal stores a signal, and wakes its run. One of that name that SQL has sent before comes first.
func (tx *Tx) Signal(ctx context.Context, run, name string, payload []byte, now time.Time) (SignalFate, error) {
	earlier, err := tx.signalFromSQL(ctx, run, name)
	if earlier != nil && err == nil {
		err = tx.takeSignal(ctx, earlier, run, name)
	}
	if err != nil {
		return "", err
	}
	return tx.deliver(ctx, run, name, payload, now)
}

// takeSignal delivers a signal from SQL, and deletes its row.
func (tx *Tx) takeSignal(ctx context.Context, r *Row, run, name string) error {
	tx.write(spanner.Delete(tx.messages, spanner.Key{r.Hash, r.Key}))
	_, err := tx.deliver(ctx, run, name, r.Payload, r.ChangedAt)
	return err
}

func (tx *Tx) deliver(ctx context.Context, run, name string, payload []byte, now time.Time) (SignalFate, error) {
	fate, message, err := tx.openForSignal(ctx, run, now)
	if err != nil || fate == SignalLate {
		return fate, err
	}
	signal, wait := runStep{run, StepID{name, SignalItem}}, runStep{run, StepID{name, OwnItem}}
	steps, err := tx.stepsAt(ctx, signal, wait)
	switch {
	case err != nil:
		return "", err
	case steps[signal] != nil && !mends(message, steps[wait]):
		return SignalRepeats, nil
	case steps[wait] != nil && steps[wait].State == StepTimedOut:
		fate = SignalLate
	case fate == SignalTaken:
		tx.wakeRun(message)
	}
	tx.PutStep(run, Step{StepID: signal.StepID, State: StepDone, Result: payload, Ended: now})
	return fate, nil
}

// mends reports whether a signal may replace an earlier one: the run is dead, and has stored nothing since it
// met that one, which it may have died of.
func mends(message *Row, wait *Step) bool {
	return message != nil && message.State == claim.Dead && (wait == nil || wait.State == StepWaiting)
}

// openForSignal makes sure that a signal has a row of the table of runs to go under, unless it is late.
func (tx *Tx) openForSignal(ctx context.Context, run string, now time.Time) (SignalFate, *Row, error) {
	messages, err := tx.status(ctx, Keyed(run))
	message := messages[run]
	if err != nil || message != nil && message.IsRun {
		return SignalTaken, message, err
	}
	rows, err := tx.runRows(ctx, run)
	switch old := rows[run]; {
	case err != nil:
		return "", nil, err
	case old.kept(now):
		return SignalLate, nil, nil
	case old != nil && !old.early(now):
		tx.deleteRun(run)
	}
	tx.putRun(run, runRow{expires: now.Add(EarlySignalsKept)})
	return SignalEarly, nil, nil
}

// signalPrefix begins the key of a row from SQL that is a signal. The name, a colon and the run's key follow.
const signalPrefix = "spez-signal:"

// signalIn returns what a row from SQL signals, if it is a signal.
func signalIn(key string) (run, name string, ok bool) {
	rest, ok := strings.CutPrefix(key, signalPrefix)
	name, run, _ = strings.Cut(rest, ":")
	return run, name, ok && run != ""
}

// SignalSQL returns the INSERT by which any program sends a signal. The next receiver to look delivers it.
func (t Tables) SignalSQL(d dialect.Dialect) string {
	key := fmt.Sprintf(d.Pick("CONCAT('%s', CAST(@signal AS STRING), ':', CAST(@key AS STRING))",
		"('%s' || $2::text || ':' || $1::text)"), signalPrefix)
	fingerprint := d.Pick("FARM_FINGERPRINT(", "spanner.farm_fingerprint(") + key + ")"
	payload := d.Pick("CAST(CAST(@payload AS STRING) AS BYTES)", "$3::text::bytea")
	into := fmt.Sprintf("INTO %s (key_hash, message_key, payload, state, seq, changed_at, %s, shard, size, due_at) "+
		"VALUES (%s, %s, %s, '%s', 0, %s(), TRUE, %[3]s & %[8]d, LENGTH(%[5]s), %[9]s)",
		d.Quote(t.messages), senderColumn, fingerprint, key, payload, claim.Incoming,
		d.Pick("PENDING_COMMIT_TIMESTAMP", "spanner.pending_commit_timestamp"), shards-1,
		d.Pick("TIMESTAMP '1970-01-01T00:00:00Z'", "'1970-01-01T00:00:00Z'::timestamptz"))
	// A repeat must not fail the sender's transaction.
	return d.Pick("INSERT OR IGNORE "+into, "INSERT "+into+" ON CONFLICT (key_hash, message_key) DO NOTHING")
}

// ArrivedSignal returns a signal that has been committed, also one from SQL that no receiver has delivered, or nil.
func (tx *Tx) ArrivedSignal(ctx context.Context, run, name string) (*Step, error) {
	id := StepID{name, SignalItem}
	signal, err := tx.Step(ctx, run, id)
	if signal != nil || err != nil {
		return signal, err
	}
	r, err := tx.signalFromSQL(ctx, run, name)
	if r == nil || err != nil {
		return nil, err
	}
	signal = &Step{StepID: id, State: StepDone, Result: r.Payload, Ended: r.ChangedAt}
	tx.PutStep(run, *signal)
	return signal, nil
}

// signalFromSQL returns the row of a signal that no receiver has delivered, or nil. Only SQL knows its key's hash.
func (tx *Tx) signalFromSQL(ctx context.Context, run, name string) (r *Row, _ error) {
	d, err := tx.Dialect(ctx)
	if err != nil {
		return nil, err
	}
	text := fmt.Sprintf("SELECT key_hash, message_key, payload, changed_at FROM %s "+
		"WHERE key_hash = %s(@p1) AND message_key = @p1",
		d.Quote(tx.messages), d.Pick("FARM_FINGERPRINT", "spanner.farm_fingerprint"))
	opts := spanner.QueryOptions{RequestTag: "spez-queue-signal"}
	rows := tx.rw.QueryWithOptions(ctx, d.Statement(text, signalPrefix+name+":"+run), opts)
	err = rows.Do(func(row *spanner.Row) (err error) {
		r, err = decode(row)
		return err
	})
	return r, err
}
