// Package schemastore keeps the schemas that events name, so that a reader needs
// no access to the source. A sink puts a batch's schema before the batch, and a
// reader gets it by an event's SchemaName. The sub-packages are where Spez's own
// sinks keep them, and any other place is a [Backend].
package schemastore

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/cache"
)

const callTimeout = 30 * time.Second

// ErrNotFound reports that the store holds no usable schema of that name. A
// schema is stored before its first event, so asking again will not help. Any
// other error from [Store.Get] may pass.
var ErrNotFound = errors.New("no such schema")

var validName = regexp.MustCompile(`^spez-[0-9a-f]{32}$`)

// Backend is where a Store keeps its schemas.
type Backend interface {
	// Save stores text under name, and succeeds if name is already there.
	Save(ctx context.Context, name, text string) error
	// Load returns what was saved under name, or an error that wraps [ErrNotFound].
	Load(ctx context.Context, name string) (string, error)
}

// Store caches a Backend. A name is a hash of the text, so an entry never goes
// stale. It is safe for concurrent use.
type Store struct {
	backend Backend
	calls   singleflight.Group
	cached  cache.Cache[string, *avro.Schema] // only schemas known to be in the backend
}

// New returns a Store over b.
func New(b Backend) *Store { return &Store{backend: b} }

// Put stores a schema. It is safe to repeat and to race, and free after the first time.
func (s *Store) Put(ctx context.Context, schema *avro.Schema) error {
	if s.Cached(schema.Name()) != nil {
		return nil
	}
	_, err := s.share(ctx, "put "+schema.Name(), func(ctx context.Context) (*avro.Schema, error) {
		return schema, s.backend.Save(ctx, schema.Name(), schema.String())
	})
	if err != nil {
		return fmt.Errorf("store schema %s of table %s: %w", schema.Name(), schema.Table(), err)
	}
	return nil
}

// Get returns the schema of that name. The name may come from any message: one
// that Spez cannot have made never reaches the backend.
func (s *Store) Get(ctx context.Context, name string) (*avro.Schema, error) {
	if schema := s.Cached(name); schema != nil {
		return schema, nil
	}
	if !validName.MatchString(name) {
		return nil, fmt.Errorf("%.60q is not the name of a Spez schema: %w", name, ErrNotFound)
	}
	schema, err := s.share(ctx, "get "+name, func(ctx context.Context) (*avro.Schema, error) {
		return s.load(ctx, name)
	})
	if err != nil {
		return nil, fmt.Errorf("fetch schema %s: %w", name, err)
	}
	return schema, nil
}

func (s *Store) load(ctx context.Context, name string) (*avro.Schema, error) {
	text, err := s.backend.Load(ctx, name)
	if err != nil {
		return nil, err
	}
	schema, err := avro.ParseSchema(text)
	switch {
	case errors.Is(err, event.ErrNewerVersion):
		return nil, err
	case err != nil:
		return nil, fmt.Errorf("%w: what is stored under the name is %w", ErrNotFound, err)
	case schema.Name() != name:
		return nil, fmt.Errorf("%w: what is stored under the name has another hash", ErrNotFound)
	}
	return schema, nil
}

// share makes one call for all who ask at once, since Pub/Sub rations them, and
// caches its result. One caller who gives up does not fail the others.
func (s *Store) share(ctx context.Context, key string, call func(context.Context) (*avro.Schema, error)) (*avro.Schema, error) {
	done := s.calls.DoChan(key, func() (any, error) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), callTimeout)
		defer cancel()
		schema, err := call(ctx)
		if err == nil {
			s.cached.Put(schema.Name(), schema, len(schema.String()))
		}
		return schema, err
	})
	select {
	case r := <-done:
		return r.Val.(*avro.Schema), r.Err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Cached returns the schema of that name if no call is needed for it, or else nil.
func (s *Store) Cached(name string) *avro.Schema { return s.cached.Get(name) }
