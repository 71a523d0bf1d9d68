package bigquerysink

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"cloud.google.com/go/iam/apiv1/iampb"
	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/api/bigquery/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/copysink"
)

const (
	// recheck is how long a look at a table and its subscription holds.
	recheck = time.Minute
	// format is the version of a [note]. The first format had none, and none of Spez's own columns.
	format = 2
	// noteMark comes before the note in a table's description, of which the rest is the user's.
	noteMark = "Kept by Spez, which needs what follows: "
)

// note is what a table's description holds, and so what is lost or restored with the table.
type note struct {
	Format int `json:"format"`
	// Created is the table's creation time. A table that is restored or cloned has another.
	Created int64 `json:"created"`
	copysink.Record
}

// noteOf returns a table's note, or the zero one.
func noteOf(names Names, t *bigquery.Table) (n note, err error) {
	_, text, _ := strings.Cut(t.Description, noteMark)
	if json.NewDecoder(strings.NewReader(text)).Decode(&n) != nil {
		return note{}, nil
	} else if n.Format > format {
		return n, failure.Refuse("table %s has format %d, and this release knows %d: upgrade Spez", names.Table,
			n.Format, format)
	}
	return n, nil
}

// describe returns a table's description with another record in it.
func describe(t *bigquery.Table, r copysink.Record) string {
	theirs, _, _ := strings.Cut(t.Description, noteMark)
	text, _ := json.Marshal(note{Format: format, Created: t.CreationTime, Record: r}) // it has only texts and times
	return strings.TrimSpace(strings.TrimSpace(theirs) + "\n\n" + noteMark + string(text))
}

// look is a table as it was seen, with a subscription that worked.
type look struct {
	names Names
	found *bigquery.Table
	note  note
	seen  time.Time
	// drained is set once its dead letters have been asked for, and there were none.
	drained atomic.Bool
	tables  sync.Map // the *table for each schema, by its name
}

// replaced reports whether the table has the note of another.
func (l *look) replaced() bool { return l.note.Format != 0 && l.note.Created != l.found.CreationTime }

func (s *Sink) recent(ctx context.Context, source string) (*look, error) {
	if known, ok := s.looks.Load(source); ok && time.Since(known.(*look).seen) < recheck {
		return known.(*look), nil
	}
	return s.look(ctx, source)
}

func (s *Sink) get(ctx context.Context, source string) (*bigquery.Table, error) {
	return s.cfg.BigQuery.Tables.Get(s.cfg.Project, s.cfg.Dataset, tableID(source)).Context(ctx).Do()
}

func (s *Sink) look(ctx context.Context, source string) (_ *look, err error) {
	s.looks.Delete(source)
	l := &look{names: s.Names(source), seen: time.Now()}
	if l.found, err = s.get(ctx, source); err != nil {
		return nil, explain(l.names, err)
	}
	if l.note, err = noteOf(l.names, l.found); err != nil {
		return nil, err
	} else if findField(l.found, idColumn) == nil || findField(l.found, exactColumn) == nil {
		return nil, failure.Refuse("table %s lacks Spez's own columns: run `spez setup`, which adds them and keeps its "+
			"rows", l.names.Table)
	}
	if err := s.checkSubscription(ctx, l.names); err != nil {
		return nil, err
	}
	s.looks.Store(source, l)
	return l, nil
}

// takes reports whether the table is its feed's, and has a shape that is no older than a batch.
func (l *look) takes(b poller.Batch) bool {
	older := !b.Events[len(b.Events)-1].CommitTime.After(l.note.Checked)
	return l.note.Feed == b.Feed && (older || !slices.ContainsFunc(b.Schema.Columns(), l.lacks))
}

func (l *look) lacks(c avro.Column) bool { return !slices.Contains(l.note.Columns, copysink.Tag(c)) }

// table returns how to write rows of a schema, less the columns that the table no longer gets.
// It returns nil if one of those is in the key.
func (l *look) table(schema *avro.Schema) (*table, error) {
	if known, ok := l.tables.Load(schema.Name()); ok {
		return known.(*table), nil
	}
	t, err := newTable(schema)
	if err != nil || slices.ContainsFunc(t.columns, func(c *column) bool { return c.Key && l.lacks(c.Column) }) {
		return nil, err
	}
	t.columns = slices.DeleteFunc(t.columns, func(c *column) bool { return l.lacks(c.Column) })
	if err := t.fit(l.names.Table, l.found, true); err != nil {
		return nil, err
	}
	for _, f := range t.fields() {
		if findField(l.found, f.Name) == nil {
			return nil, failure.Refuse("table %s has lost its column %s: add it again, and run `spez resync`",
				l.names.Table, f.Name)
		}
	}
	l.tables.Store(schema.Name(), t)
	return t, nil
}

// CheckSchema returns an error, with its fix, unless a table's copy can take its rows and its subscription works.
func (s *Sink) CheckSchema(ctx context.Context, schema *avro.Schema) error {
	t, err := newTable(schema)
	if err != nil {
		return err
	}
	l, err := s.look(ctx, schema.Table())
	if err != nil {
		return err
	}
	return t.fit(l.names.Table, l.found, l.note.Format != 0)
}

func (s *Sink) subscription(ctx context.Context, name string, otherwise error) (*pubsubpb.Subscription, error) {
	req := &pubsubpb.GetSubscriptionRequest{Subscription: name}
	sub, err := s.cfg.PubSub.SubscriptionAdminClient.GetSubscription(ctx, req, failure.NoRetry)
	if status.Code(err) == codes.NotFound {
		return nil, fmt.Errorf("subscription %s does not exist, so %w: run `spez setup`", name, otherwise)
	} else if err != nil {
		return nil, fmt.Errorf("look at subscription %s, which needs roles/pubsub.viewer: %w", name, err)
	}
	return sub, nil
}

var (
	errNothingArrives = failure.Refuse("nothing would reach BigQuery")
	errExpireUnseen   = failure.Refuse("rows that BigQuery refuses would expire unseen")
)

func (s *Sink) checkSubscription(ctx context.Context, names Names) error {
	sub, err := s.subscription(ctx, names.Subscription, errNothingArrives)
	if err != nil {
		return err
	}
	dead, err := s.subscription(ctx, names.DeadSubscription, errExpireUnseen)
	if err != nil {
		return err
	}
	if err := judge(names, sub, dead); err != nil {
		return err
	}
	// A policy that this account may not read is no fault: `spez setup` and `spez doctor` check it for one that may.
	topicPolicy, err1 := s.cfg.PubSub.TopicAdminClient.GetIamPolicy(ctx,
		&iampb.GetIamPolicyRequest{Resource: names.DeadTopic}, failure.NoRetry)
	subPolicy, err2 := s.cfg.PubSub.SubscriptionAdminClient.GetIamPolicy(ctx,
		&iampb.GetIamPolicyRequest{Resource: names.Subscription}, failure.NoRetry)
	if err1 != nil || err2 != nil {
		return nil
	}
	return judgeGrants(names, topicPolicy, subPolicy)
}

func judge(names Names, sub, dead *pubsubpb.Subscription) error {
	c, dotted := sub.GetBigqueryConfig(), strings.NewReplacer(":", ".").Replace
	switch {
	case sub.GetTopic() != names.Topic || dotted(c.GetTable()) != dotted(names.Table) || !c.GetUseTableSchema():
		return failure.Refuse("subscription %s must write topic %s to table %s, by the table's schema: correct it",
			names.Subscription, names.Topic, names.Table)
	case c.GetDropUnknownFields():
		return failure.Refuse("subscription %s drops unknown fields, which would lose a new column's values in "+
			"silence: turn that off",
			names.Subscription)
	case c.GetState() != pubsubpb.BigQueryConfig_ACTIVE && c.GetState() != pubsubpb.BigQueryConfig_STATE_UNSPECIFIED:
		return failure.Refuse("subscription %s is in state %s, and writes nothing: check the table, and the grants "+
			"that `spez setup --print` gives",
			names.Subscription, c.GetState())
	case sub.GetDeadLetterPolicy().GetDeadLetterTopic() != names.DeadTopic:
		return failure.Refuse("subscription %s must have the dead-letter topic %s, or %s: correct it",
			names.Subscription, names.DeadTopic, errExpireUnseen)
	case dead.GetTopic() != names.DeadTopic:
		return failure.Refuse("subscription %s must be of topic %s, or %s: delete it, and run `spez setup`",
			names.DeadSubscription, names.DeadTopic, errExpireUnseen)
	}
	return nil
}

// judgeGrants refuses policies under which Pub/Sub's own account could not move a message to the dead letters.
func judgeGrants(names Names, deadTopic, subscription *iampb.Policy) error {
	for _, need := range []struct {
		policy         *iampb.Policy
		resource, role string
	}{
		{deadTopic, names.DeadTopic, "roles/pubsub.publisher"},
		{subscription, names.Subscription, "roles/pubsub.subscriber"},
	} {
		isAgent := func(member string) bool { return strings.HasSuffix(member, "@gcp-sa-pubsub.iam.gserviceaccount.com") }
		granted := slices.ContainsFunc(need.policy.GetBindings(), func(b *iampb.Binding) bool {
			return b.GetRole() == need.role && slices.ContainsFunc(b.GetMembers(), isAgent)
		})
		if !granted {
			return failure.Refuse("%s does not grant %s to Pub/Sub's own account, so %s: grant it there, as `spez setup "+
				"--print` shows",
				need.resource, need.role, errExpireUnseen)
		}
	}
	return nil
}
