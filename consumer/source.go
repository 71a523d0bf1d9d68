package consumer

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"cloud.google.com/go/pubsub/v2"
	"cloud.google.com/go/spanner"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/outage"
	"github.com/spez/spez/internal/rowdecode"
	"github.com/spez/spez/internal/subscription"
	"github.com/spez/spez/schemastore"
	"github.com/spez/spez/schemastore/pubsubschemas"
	"github.com/spez/spez/schemastore/spannerschemas"
)

// ErrUndecodable reports a message that is not a Spez event, names a schema that
// does not exist, or does not hold one whole row.
var ErrUndecodable = errors.New("undecodable message")

// Source is where events come from.
type Source struct {
	pubsub  *pubsub.Client
	spanner *spanner.Client
	name    string
	topic   bool
}

// Subscription is the Pub/Sub subscription with this ID or full name.
func Subscription(client *pubsub.Client, name string) Source {
	return Source{pubsub: client, name: name}
}

// Topic is the Pub/Sub topic with this ID or full name. It serves only [Watch].
func Topic(client *pubsub.Client, name string) Source {
	return Source{pubsub: client, name: name, topic: true}
}

// Queue is the Spez queue of this name.
func Queue(client *spanner.Client, name string) Source {
	return Source{spanner: client, name: name}
}

func (s Source) valid() bool { return s.name != "" && (s.pubsub != nil || s.spanner != nil) }

// String returns the source's full name.
func (s Source) String() string {
	switch {
	case s.spanner != nil:
		return s.spanner.DatabaseName() + "/queues/" + s.name
	case s.pubsub == nil:
		return s.name
	case s.topic:
		return subscription.TopicName(s.pubsub, s.name)
	}
	return subscription.Name(s.pubsub, s.name)
}

// reader turns messages into events.
type reader struct {
	schemas *schemastore.Store
	outage  *outage.Tracker
	report  func(context.Context, error)
}

func newReader(s Source, log *slog.Logger, report func(context.Context, error)) (*reader, error) {
	r := &reader{outage: outage.New(log, "fetch a schema"), report: report}
	if s.spanner != nil {
		r.schemas = spannerschemas.New(s.spanner)
		return r, nil
	}
	var err error
	r.schemas, err = pubsubschemas.Beside(s.pubsub.TopicAdminClient, s.String())
	return r, err
}

// parse and complete make an event in two steps, since only the second can block.
// An error that is not [ErrUndecodable] finds no fault with the message.
func parse(attributes map[string]string, data []byte) (event.Event, error) {
	e, err := event.Parse(attributes, data)
	if err != nil && !errors.Is(err, event.ErrNewerVersion) {
		err = fmt.Errorf("%w: %w", ErrUndecodable, err)
	}
	return e, err
}

// complete gives e its schema, for which it waits as long as ctx lasts.
func (r *reader) complete(ctx context.Context, e *Event) (err error) {
	if e.Schema = r.schemas.Cached(e.SchemaName); e.Schema == nil {
		if e.Schema, err = r.fetch(ctx, e.SchemaName); err != nil {
			return err
		}
	}
	if err := rowdecode.Check(e.Schema, &e.Event); err != nil {
		return fmt.Errorf("%w: %w", ErrUndecodable, err)
	}
	return nil
}

func (r *reader) fetch(ctx context.Context, name string) (*avro.Schema, error) {
	for {
		schema, err := r.schemas.Get(ctx, name)
		switch {
		case err == nil:
			r.outage.Succeeded(ctx)
			return schema, nil
		case errors.Is(err, schemastore.ErrNotFound):
			return nil, fmt.Errorf("%w: %w", ErrUndecodable, err)
		case errors.Is(err, event.ErrNewerVersion) || ctx.Err() != nil:
			return nil, err
		}
		r.report(ctx, err)
		if err := r.outage.Wait(ctx, err); err != nil {
			return nil, err
		}
	}
}
