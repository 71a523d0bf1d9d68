package archive

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"time"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/cache"
	"github.com/spez/spez/schemastore"
)

// Kind is what all events of a container have in common, besides their day.
type Kind struct {
	Schema *avro.Archive
	// Format is the one that the events were sent in. They are stored in binary.
	Format event.Format
	// Approximate is as in [event.Event].
	Approximate bool
}

// Record is an event that is ready for a container.
type Record struct {
	Kind
	ID         string
	CommitTime time.Time
	Data       []byte
}

// PoisonError reports a message that will never be an event, however often it
// is tried. It quotes none of the message's data.
type PoisonError struct{ Reason error }

func (e *PoisonError) Error() string { return e.Reason.Error() }

// Encoder turns messages into records. It is safe for concurrent use.
type Encoder struct {
	store   *schemastore.Store
	schemas cache.Cache[schemaKey, *avro.Archive]
}

type schemaKey struct {
	name  string
	extra bool
}

// NewEncoder returns an Encoder for messages whose schemas are in store.
func NewEncoder(store *schemastore.Store) *Encoder { return &Encoder{store: store} }

// Encode returns a message as a record, whose Data is appended to buf. An error
// is a [*PoisonError], or wraps [event.ErrNewerVersion], or else may pass.
func (c *Encoder) Encode(ctx context.Context, buf []byte, attrs map[string]string, data []byte) (Record, error) {
	e, err := event.Parse(attrs, data)
	if errors.Is(err, event.ErrNewerVersion) {
		return Record{}, err
	} else if err != nil {
		return Record{}, &PoisonError{err}
	}
	key := schemaKey{e.SchemaName, len(e.Extra) > 0}
	schema := c.schemas.Get(key)
	if schema == nil {
		row, err := c.store.Get(ctx, e.SchemaName)
		if errors.Is(err, schemastore.ErrNotFound) {
			return Record{}, &PoisonError{err}
		} else if err != nil {
			return Record{}, err
		}
		if schema = avro.NewArchive(row); key.extra {
			schema = schema.WithExtra()
		}
		c.schemas.Put(key, schema, len(schema.String()))
	}
	switch year := e.CommitTime.Year(); {
	case e.Table != schema.Schema().Table():
		err = fmt.Errorf("attribute %s does not name the table of schema %s", event.AttrTable, e.SchemaName)
	case len(url.QueryEscape(e.Table)) > maxTableBytes:
		err = errors.New("the table's name is too long for a folder")
	case year < 1 || year > 9999:
		err = fmt.Errorf("attribute %s lies outside the years 1 to 9999", event.AttrCommitTime)
	default:
		buf, err = schema.Append(buf, &e)
	}
	if err == nil && len(buf) > MaxBlockBytes {
		err = fmt.Errorf("the row is over %d MiB in Avro binary", MaxBlockBytes>>20)
	}
	if err != nil {
		return Record{}, &PoisonError{err}
	}
	return Record{Kind: Kind{schema, e.Format, e.Approximate}, ID: e.ID, CommitTime: e.CommitTime, Data: buf}, nil
}
