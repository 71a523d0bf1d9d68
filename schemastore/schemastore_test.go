package schemastore_test

import (
	"errors"
	"strconv"
	"strings"
	"sync"
	"testing"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/schemastore"
	"github.com/spez/spez/schemastore/pubsubschemas"
	"github.com/spez/spez/schemastore/spannerschemas"
	"github.com/spez/spez/speztest"
)

func schemaOf(t *testing.T, table string) *avro.Schema {
	s, err := avro.NewSchema("", table, []avro.Column{{Name: "ID", Type: "INT64", Key: true}})
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func TestStores(t *testing.T) {
	t.Parallel()
	for name, d := range map[string]dialect.Dialect{"pubsub": dialect.GoogleSQL, "googlesql": dialect.GoogleSQL, "postgresql": dialect.PostgreSQL} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			env, ctx := speztest.New(t, speztest.Config{Dialect: databasepb.DatabaseDialect(d), DDL: spannerschemas.DDL(databasepb.DatabaseDialect(d))}), t.Context()
			open, read := func() *schemastore.Store { return spannerschemas.New(env.Spanner) }, "StreamingRead"
			if name == "pubsub" {
				open, read = func() *schemastore.Store { return pubsubschemas.New(env.Schemas, env.Project) }, "GetSchema"
			}
			reader, want := open(), schemaOf(t, "orders")
			if _, err := reader.Get(ctx, want.Name()); !errors.Is(err, schemastore.ErrNotFound) {
				t.Errorf("before Put: %v", err)
			}
			var wg sync.WaitGroup
			for range 3 {
				wg.Go(func() {
					if err := open().Put(ctx, want); err != nil {
						t.Error(err)
					}
				})
			}
			wg.Wait()
			env.Inject(speztest.Fault{Method: read, Times: 1, Err: status.Error(codes.PermissionDenied, "not now")})
			if _, err := reader.Get(ctx, want.Name()); err == nil || errors.Is(err, schemastore.ErrNotFound) {
				t.Errorf("a refused read: %v", err)
			}
			before := env.Count(read)
			for range 3 {
				if got, err := reader.Get(ctx, want.Name()); err != nil || got.String() != want.String() {
					t.Errorf("got %v, %v", got, err)
				}
			}
			if n := env.Count(read) - before; n != 1 {
				t.Errorf("%d reads for one schema", n)
			}
		})
	}
}

func TestWhatIsStoredIsChecked(t *testing.T) {
	t.Parallel()
	env, ctx, s := speztest.New(t, speztest.Config{}), t.Context(), schemaOf(t, "orders")
	store := spannerschemas.New(env.Spanner)
	if _, err := store.Get(ctx, s.Name()); err == nil || errors.Is(err, schemastore.ErrNotFound) || !strings.Contains(err.Error(), "spez setup") {
		t.Errorf("with no table: %v", err)
	}
	if err := env.ApplyDDL(ctx, spannerschemas.DDL(databasepb.DatabaseDialect_GOOGLE_STANDARD_SQL)...); err != nil {
		t.Fatal(err)
	}
	for text, want := range map[string]error{
		"garbage":                      schemastore.ErrNotFound,
		schemaOf(t, "others").String(): schemastore.ErrNotFound,
		`{"spezVersion":4}`:            event.ErrNewerVersion,
	} {
		if _, err := env.Spanner.Apply(ctx, []*spanner.Mutation{spanner.Replace("spez_schemas", []string{"name", "definition"}, []any{s.Name(), text})}); err != nil {
			t.Fatal(err)
		}
		if _, err := store.Get(ctx, s.Name()); !errors.Is(err, want) {
			t.Errorf("%s gave %v, want %v", text, err, want)
		}
	}
}

func TestTheCacheIsBounded(t *testing.T) {
	t.Parallel()
	env := speztest.New(t, speztest.Config{})
	store := pubsubschemas.New(env.Schemas, env.Project)
	var names []string
	for i := range 60 {
		s := schemaOf(t, strings.Repeat("t", 100_000)+strconv.Itoa(i)) // 200 KB of text
		if err := store.Put(t.Context(), s); err != nil {
			t.Fatal(err)
		}
		names = append(names, s.Name())
	}
	cached := 0
	for _, name := range names {
		if store.Cached(name) != nil {
			cached++
		}
	}
	if cached != 41 {
		t.Errorf("%d schemas of 200 KB in a cache of 8 MiB", cached)
	}
}
