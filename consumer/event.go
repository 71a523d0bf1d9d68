package consumer

import (
	"context"
	"fmt"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/rowdecode"
)

// Event is one change to one row. Its Data is known to be a whole row of Schema;
// use it as it is, or through [Event.Decode].
type Event struct {
	event.Event
	// Schema is the schema that the row was written with.
	Schema *avro.Schema
	// Attempt counts from 1. On Pub/Sub it starts again with each process.
	Attempt int

	from *delivery // nil unless a Consumer made the event
}

// Decode stores the row in dst, a pointer to a struct or to a map[string]any.
//
// A field takes the column that its spanner tag or its name gives, in any case.
// Columns with no field are ignored, and fields with no column become zero. A
// field may have any type that holds the value exactly, among them the Spanner
// client's null types, pointers, time.Time, civil.Date and big.Rat. NULL needs a
// type that can show it, except in a delete, which carries only its key.
//
// The error is [Permanent], since another attempt would meet the same row.
func (e *Event) Decode(dst any) error {
	if err := rowdecode.Decode(e.Schema, &e.Event, dst); err != nil {
		return Permanent(fmt.Errorf("decode a row of %s: %w", e.Table, err))
	}
	return nil
}

// DecodeBefore is [Event.Decode] for the row as it was before the change, and reports
// whether the event has one. An update or a delete does, if its feed sends old values.
func (e *Event) DecodeBefore(dst any) (bool, error) {
	ok, err := rowdecode.DecodeBefore(e.Schema, &e.Event, dst)
	if err != nil {
		return false, Permanent(fmt.Errorf("decode the row of %s before a change: %w", e.Table, err))
	}
	return ok, nil
}

// Changed returns the columns whose values differ from the row before, in table order.
// It is empty if the event has no row before.
func (e *Event) Changed() []string { return rowdecode.Changed(e.Schema, &e.Event) }

// Typed returns a Handler that decodes each row into a T for handle.
func Typed[T any](handle func(ctx context.Context, e *Event, row T) error) Handler {
	return func(ctx context.Context, e *Event) error {
		var row T
		if err := e.Decode(&row); err != nil {
			return err
		}
		return handle(ctx, e, row)
	}
}
