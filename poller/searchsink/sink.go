// Package searchsink keeps a copy of a poller's tables in OpenSearch or Elasticsearch:
// an index for each table, and in it a document for each row.
//
// A document's version is its commit time in nanoseconds, so the server refuses an older one. The
// server soon forgets the version of a deleted document, so the sink remembers those itself.
package searchsink

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/copysink"
)

// maxBatchBytes is in the range that the servers' makers advise for a bulk request.
const maxBatchBytes = 5 << 20

// Config configures a [Sink].
type Config struct {
	// URL is the server's, as https://HOST:PORT, with any path that a proxy needs. It is required.
	URL string
	// Prefix goes before the name of each index. It may have lower-case letters, digits and -_.
	Prefix string
	// User and Password, or else APIKey in its encoded form, log in.
	User, Password, APIKey string
	// TLS is for a private authority or a client certificate.
	TLS *tls.Config
}

// Sink is a [poller.Sink] that keeps a copy. It is safe for concurrent use.
type Sink struct {
	cfg    Config
	client http.Client

	mapped    sync.Map     // the names of the schemas that their indexes are known to fit
	looks     sync.Map     // the last look at each table's index
	lastPurge atomic.Int64 // of old tombstones, in Unix seconds
}

var validPrefix = regexp.MustCompile(`^([a-z0-9][a-z0-9._-]{0,63})?$`)

// New returns a Sink. It makes no calls.
func New(cfg Config) (*Sink, error) {
	u, err := url.Parse(cfg.URL)
	switch {
	case err != nil, u.Host == "", u.Scheme != "https" && u.Scheme != "http", strings.ContainsAny(cfg.URL, "@?#"):
		return nil, errors.New("searchsink: the URL must be https://HOST:PORT, with no login and no query")
	case !validPrefix.MatchString(cfg.Prefix):
		return nil, errors.New("searchsink: a prefix has up to 64 lower-case letters, digits and -_., and no sign first")
	case cfg.APIKey != "" && cfg.User != "":
		return nil, errors.New("searchsink: log in with a user or with an API key, and not both")
	}
	cfg.URL = strings.TrimSuffix(cfg.URL, "/")
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.TLSClientConfig, transport.MaxIdleConnsPerHost = cfg.TLS.Clone(), transport.MaxIdleConns
	transport.DisableCompression = true // answers are filtered, and compressing them costs the server more than it saves
	noRedirect := func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return &Sink{cfg: cfg, client: http.Client{Transport: transport, CheckRedirect: noRedirect}}, nil
}

// Close ends the sink's idle connections.
func (s *Sink) Close() { s.client.CloseIdleConnections() }

// Index returns the index of a table: its name in lower case, after the prefix.
func (s *Sink) Index(table string) string {
	name := s.cfg.Prefix + strings.ToLower(table)
	if strings.HasPrefix(name, "_") { // which no index's name may
		return "spez" + name
	}
	return name
}

// The sink's own indexes are hidden. No table's index has their names, since no table's name has a dash.
func (s *Sink) recordIndex() string    { return s.cfg.Prefix + "spez-copies" }
func (s *Sink) tombstoneIndex() string { return s.cfg.Prefix + "spez-deleted" }

func (s *Sink) name(index string) string {
	_, address, _ := strings.Cut(s.cfg.URL, "://")
	return "search://" + address + "/" + index
}

// Describe names a table's index, and asks for typed rows.
func (s *Sink) Describe(table string) poller.Destination {
	return poller.Destination{
		Name: s.name(s.Index(table)), MaxBatchBytes: maxBatchBytes, Rows: true, Copy: keeper{s}, Lasting: failure.IsRefusal,
	}
}

// Send indexes and deletes a batch's documents in one bulk request. It gives a [poller.Permanent]
// error if the mapping refuses one. The others are then stored, and sending them again changes nothing.
func (s *Sink) Send(ctx context.Context, b poller.Batch) error {
	if b.Feed == "" || len(b.Rows) != len(b.Events) {
		return failure.Refuse("a copy takes rows only from its own feed: to fill it again, run `spez resync`")
	}
	docs, err := documentsOf(b)
	if err != nil {
		return poller.Unsendable(err)
	}
	if _, known := s.mapped.Load(b.Schema.Name()); !known {
		if err := s.extendMapping(ctx, b.Schema); failure.IsRefusal(err) {
			return s.unlessSuperseded(ctx, b, err)
		} else if err != nil {
			return err
		}
	}
	index := s.Index(b.Schema.Table())
	deleted, err := s.deletedLater(ctx, index, docs)
	if err != nil {
		return err
	}
	return s.store(ctx, index, slices.DeleteFunc(docs, func(d document) bool { return d.version < deleted[d.id] }))
}

// unlessSuperseded returns a refusal, unless the batch is from before the table's last resync, which has later
// versions of its rows. A backlog may have a column's old type, which the index that was made for the new one refuses.
func (s *Sink) unlessSuperseded(ctx context.Context, b poller.Batch, refusal error) error {
	notes, err := s.notes(ctx, []string{b.Schema.Table()})
	since := notes[b.Schema.Table()].Record.Since
	if err == nil && slices.ContainsFunc(b.Events, func(e event.Event) bool { return !e.CommitTime.Before(since) }) {
		return refusal
	}
	return err
}

// CheckSchema returns an error, with its fix, if the login fails, or a table's
// index holds another program's documents or cannot take a column. It changes nothing.
func (s *Sink) CheckSchema(ctx context.Context, schema *avro.Schema) error {
	found, err := s.mappingOf(ctx, s.Index(schema.Table()))
	if missingIndex(err) {
		return nil // the feed creates it
	} else if err != nil {
		return err
	}
	_, err = found.lacks(s.Index(schema.Table()), schema)
	return cmp.Or(err, s.checkAdoptable(ctx, schema.Table()))
}

// document is a row as an index has it.
type document struct {
	id      string
	version int64
	body    []byte // nil for a delete
}

func documentsOf(b poller.Batch) ([]document, error) {
	schema, columns := b.Schema.WithoutBefore(), b.Schema.Columns()
	docs, text := make([]document, len(b.Events)), make([]byte, 0, 256*len(b.Events))
	for i, row := range b.Rows {
		e, start := &b.Events[i], len(text)
		docs[i] = document{id: documentID(columns, row), version: copysink.Number(e.ID[copysink.RowIDLength:])}
		if e.Op == event.Delete {
			continue
		}
		var err error
		if text, err = schema.Append(text, event.Plain, row); err != nil {
			return nil, fmt.Errorf("make its document: %w", err)
		}
		docs[i].body = text[start:len(text):len(text)]
	}
	return docs, nil
}
