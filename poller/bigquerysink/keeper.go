package bigquerysink

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/api/bigquery/v2"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/copysink"
)

const (
	// pageRows is how many rows a sweep deletes, or how many dead letters are taken, at a time.
	pageRows = 500
	// reasonAttribute is where Pub/Sub says why a message became a dead letter.
	reasonAttribute = "CloudPubSubDeadLetterSourceDeliveryErrorMessage"
)

// keeper is the [copysink.Keeper] of a Sink. BigQuery applies each change as it comes, so a step only ends resyncs.
type keeper struct{ *Sink }

func (k keeper) Name() string { return "bigquery://" + k.cfg.Project + "." + k.cfg.Dataset }

func (k keeper) Inspect(ctx context.Context, feed string, tables []string) (copysink.Status, error) {
	status := copysink.Status{
		Records: map[string]copysink.Record{}, Damage: map[string]string{}, Outdated: map[string]bool{},
	}
	var failed error // the later tables are looked at all the same, since their subscriptions may be gone
	for _, source := range tables {
		l, err := k.recent(ctx, source)
		if errors.Is(err, errNothingArrives) {
			err = cmp.Or(k.disown(ctx, feed, source), err)
		}
		if failed = cmp.Or(failed, err); failed != nil || l.note.Format == 0 {
			continue
		}
		status.Records[source], status.Outdated[source] = l.note.Record, l.outgrown()
		if damage := l.damage(); damage != "" {
			status.Damage[source] = damage
		}
		if l.note.Feed != feed {
			continue
		}
		refused, err := k.refusals(ctx, source, l)
		if err != nil {
			return status, err
		}
		status.Refused = append(status.Refused, refused...)
	}
	return status, failed
}

// disown records that a table's subscription is gone. Whoever makes it again may give it the old one's stamp.
func (k keeper) disown(ctx context.Context, feed, source string) error {
	found, err := k.get(ctx, source)
	if err != nil {
		return explain(k.Names(source), err)
	}
	n, err := noteOf(k.Names(source), found)
	if err != nil || n.Feed != feed || n.Settings == "" {
		return err
	}
	n.Settings, n.Filled, n.Reason = "", false, "its subscription was gone, with whatever was published meanwhile"
	return k.patch(ctx, source, found, &bigquery.Table{Description: describe(found, n.Stamps, n.Record)})
}

// refusals returns the dead letters that were taken and are not yet on record. It takes more once with each look.
func (k keeper) refusals(ctx context.Context, source string, l *look) ([]copysink.Refusal, error) {
	if taken, ok := k.taken.Load(source); ok {
		return taken.([]copysink.Refusal), nil
	} else if l.drained.Load() {
		return nil, nil
	}
	refused, err := k.deadLetters(ctx, source)
	if len(refused) > 0 {
		k.taken.Store(source, refused)
	}
	l.drained.Store(err == nil && len(refused) == 0)
	return refused, err
}

// deadLetters takes some of a table's dead letters. They come again unless a step says that they are on record.
func (k keeper) deadLetters(ctx context.Context, source string) (refused []copysink.Refusal, err error) {
	req := &pubsubpb.PullRequest{Subscription: k.Names(source).DeadSubscription, MaxMessages: pageRows}
	req.ReturnImmediately = true //nolint:staticcheck // What it misses waits for the next look.
	reply, err := k.cfg.PubSub.SubscriptionAdminClient.Pull(ctx, req, failure.NoRetry)
	if err != nil {
		return nil, fmt.Errorf("take dead letters from %s, which needs roles/pubsub.subscriber: %w", req.Subscription, err)
	}
	for _, m := range reply.GetReceivedMessages() {
		attributes := m.GetMessage().GetAttributes()
		r := copysink.Refusal{
			Table: source, ID: cmp.Or(attributes[event.AttrID], m.GetMessage().GetMessageId()), Key: keyOf(attributes),
			Reason:  "BigQuery refused it: " + cmp.Or(attributes[reasonAttribute], "Pub/Sub gave no reason"),
			Receipt: m.GetAckId(),
		}
		if len(r.Key) == 0 {
			r.Reason = "only `spez resync` can mend it, since its message has no key. " + r.Reason
		}
		refused = append(refused, r)
	}
	return refused, nil
}

// unchanged returns a new look at a table, or [copysink.ErrStale] if it is no longer as it was seen.
// Writing a record takes the table for the one that it describes, which would hide a restore.
func (k keeper) unchanged(ctx context.Context, seen copysink.Status, source string) (*look, error) {
	l, err := k.look(ctx, source)
	if err != nil {
		return nil, err
	}
	if !reflect.DeepEqual(l.note.Record, seen.Records[source]) || l.damage() != "" && seen.Damage[source] == "" {
		return nil, copysink.ErrStale
	}
	return l, nil
}

func (s *Sink) patch(ctx context.Context, source string, found, changed *bigquery.Table) error {
	defer s.looks.Delete(source)
	call := s.cfg.BigQuery.Tables.Patch(s.cfg.Project, s.cfg.Dataset, tableID(source), changed).Context(ctx)
	call.Header().Set("If-Match", found.Etag)
	_, err := call.Do()
	if hasStatus(err, http.StatusPreconditionFailed) {
		return copysink.ErrStale
	}
	return explain(s.Names(source), err)
}

func (k keeper) Prepare(ctx context.Context, _ string, seen copysink.Status, tables []copysink.Table) error {
	for _, given := range tables {
		l, err := k.unchanged(ctx, seen, given.Name)
		if err != nil {
			return err
		}
		changed := &bigquery.Table{Description: describe(l.found, l.made, given.Record)}
		if given.Schema != nil {
			t, err := newTable(given.Schema)
			if err == nil {
				err = t.fit(l.names.Table, l.found, l.note.Format != 0)
			}
			if err != nil {
				return err
			}
			changed.Schema = withFields(l.found, t.fields())
		}
		if err := k.patch(ctx, given.Name, l.found, changed); err != nil {
			return err
		}
	}
	return nil
}

func (k keeper) Advance(ctx context.Context, _ string, seen copysink.Status, step copysink.Step) error {
	receipts := map[string][]string{}
	for _, r := range step.Recorded {
		name := k.Names(r.Table).DeadSubscription
		receipts[name] = append(receipts[name], r.Receipt)
		k.taken.Delete(r.Table)
	}
	for name, ids := range receipts {
		req := &pubsubpb.AcknowledgeRequest{Subscription: name, AckIds: ids}
		if err := k.cfg.PubSub.SubscriptionAdminClient.Acknowledge(ctx, req, failure.NoRetry); err != nil {
			return fmt.Errorf("acknowledge dead letters of %s: %w", name, err)
		}
	}
	for _, source := range step.Sweep {
		l, err := k.unchanged(ctx, seen, source)
		if err != nil {
			return err
		}
		if err := k.sweep(ctx, source, l); err != nil {
			return err
		}
		record := l.note.Record
		record.Filled = true
		changed := &bigquery.Table{Description: describe(l.found, l.made, record)}
		if err := k.patch(ctx, source, l.found, changed); err != nil {
			return err
		}
	}
	return nil
}

// sweep publishes a delete for each row from before the resync, since BigQuery takes no DELETE while changes
// stream. The deletes count as made just before it, so a row whose snapshot is still on its way comes back.
func (k keeper) sweep(ctx context.Context, source string, l *look) error {
	if l.note.Since.IsZero() {
		return nil
	}
	key := primaryKeyOf(l.found)
	sql := fmt.Sprintf("SELECT %s FROM `%s` WHERE IFNULL(SUBSTR(%s, %d), '') < '%s'",
		backquoted(key), l.names.Table, idColumn, copysink.RowIDLength+1, copysink.Mark(l.note.Since))
	return k.query(ctx, l.names, sql, func(rows []*bigquery.TableRow) error {
		for part := range slices.Chunk(rows, pageRows) {
			messages := make([]*pubsubpb.PubsubMessage, len(part))
			for i, row := range part {
				messages[i] = deletion(l, key, row)
			}
			if err := k.publish(ctx, source, messages); err != nil {
				return err
			}
		}
		return nil
	})
}

// deletion returns the message that deletes a row, from its key as a query returns it.
func deletion(l *look, key []string, row *bigquery.TableRow) *pubsubpb.PubsubMessage {
	id := event.NewID(event.Change{CommitTime: l.note.Since.Add(-time.Nanosecond), Snapshot: true})
	fields := change(id, true)
	for i, name := range key {
		text, isText := row.F[i].V.(string)
		switch kind := kindOf(findField(l.found, name)); {
		case !isText:
		case kind == "INT64", kind == "TIMESTAMP", kind == "BOOL": // a time is in microseconds, which a message may have too
			fields[name] = json.RawMessage(text)
		default:
			fields[name] = text
		}
	}
	data, _ := json.Marshal(fields) // BigQuery has written the numbers
	return &pubsubpb.PubsubMessage{Data: data}
}

// query passes on the pages of a query's result.
func (k keeper) query(ctx context.Context, names Names, sql string, each func([]*bigquery.TableRow) error) error {
	req := &bigquery.QueryRequest{Query: sql, UseLegacySql: new(false), MaxResults: 1}
	started, err := k.cfg.BigQuery.Jobs.Query(k.cfg.Project, req).Context(ctx).Do()
	if err != nil {
		return explain(names, err)
	}
	job := started.JobReference
	for token, done := "", false; !done; {
		page, err := k.cfg.BigQuery.Jobs.GetQueryResults(job.ProjectId, job.JobId).Location(job.Location).
			FormatOptionsUseInt64Timestamp(true).MaxResults(20 * pageRows).PageToken(token).Context(ctx).Do()
		if err != nil {
			return explain(names, err)
		}
		if err := each(page.Rows); err != nil {
			return err
		}
		token, done = page.PageToken, page.JobComplete && page.PageToken == ""
	}
	return nil
}
