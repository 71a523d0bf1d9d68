package searchsink

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/internal/httperr"
)

// maxReplyBytes is above the servers' own limit on a document.
const maxReplyBytes = 256 << 20

// cause is why the server refuses a request or a part of one. Its reason may quote a document, and is never shown.
type cause struct {
	Type   string `json:"type"`
	Reason string `json:"reason"`
}

var causeType = regexp.MustCompile(`^[a-z_]{1,80}$`)

// serverError is an answer that is no success.
type serverError struct {
	status int
	kind   string // as in index_not_found_exception, or empty
}

func newServerError(status int, c cause) *serverError {
	return &serverError{status: status, kind: causeType.FindString(c.Type)}
}

func (e *serverError) Error() string {
	return strings.TrimSpace(fmt.Sprintf("the search server answers %d %s %s", e.status, http.StatusText(e.status),
		e.kind))
}

// explain returns the error with its fix, as lasting or as an outage. Either still wraps it.
func (e *serverError) explain() error {
	switch {
	case e.status == http.StatusTooManyRequests, e.status == http.StatusRequestTimeout, e.status >= 500:
		return failure.Outage(e)
	case e.kind == indexNotFound:
		return failure.Outage(fmt.Errorf("an index is missing, which the feed makes anew: %w", e))
	case e.kind == "cluster_block_exception", e.kind == "index_closed_exception":
		return e.lasting("open the index, or lift its block")
	case e.status == http.StatusUnauthorized:
		return e.lasting("check searchUser and searchPassword, or searchAPIKey")
	case e.status == http.StatusForbidden:
		return e.lasting("let this user create, manage, read and write the tables' indexes, " +
			"spez-copies and spez-deleted")
	}
	return e.lasting("check the sink's URL, and the server's log")
}

// lasting marks an answer that will stay the same until someone acts.
func (e *serverError) lasting(fix string) error {
	return fmt.Errorf("%w: %w", e, failure.Refuse("%s", fix))
}

const indexNotFound = "index_not_found_exception"

func hasKind(err error, kind string) bool {
	e, ok := errors.AsType[*serverError](err)
	return ok && e.kind == kind
}

func missingIndex(err error) bool { return hasKind(err, indexNotFound) }

// call makes one attempt at a request, and decodes the answer into reply unless that is nil.
func (s *Sink) call(ctx context.Context, method, path string, body []byte, reply any) error {
	req, err := http.NewRequestWithContext(ctx, method, s.cfg.URL+"/"+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	req.Header.Set("Content-Type", "application/json")
	if strings.HasPrefix(path, "_bulk") {
		req.Header.Set("Content-Type", "application/x-ndjson")
	}
	if s.cfg.APIKey != "" {
		req.Header.Set("Authorization", "ApiKey "+s.cfg.APIKey)
	} else if s.cfg.User != "" {
		req.SetBasicAuth(s.cfg.User, s.cfg.Password)
	}
	status, text, err := s.exchange(req)
	switch {
	case errors.As(err, new(*tls.CertificateVerificationError)), errors.Is(err, http.ErrSchemeMismatch):
		return failure.Refuse("reach the search server: set searchCAFile for a private authority, "+
			"or write opensearch+http:// for no TLS: %w", err)
	case err != nil:
		return failure.Outage(fmt.Errorf("reach the search server: %w", err))
	case status >= http.StatusMultipleChoices:
		var refusal struct{ Error cause }
		_ = json.Unmarshal(text, &refusal) // a proxy's answer has only its status
		return newServerError(status, refusal.Error).explain()
	case reply != nil && json.Unmarshal(text, reply) != nil:
		return errNoServer
	}
	return nil
}

var errNoServer = failure.Refuse("the answer is not that of OpenSearch or Elasticsearch: check the sink's URL")

func (s *Sink) exchange(req *http.Request) (status int, text []byte, err error) {
	reply, err := s.client.Do(req)
	if err == nil {
		defer reply.Body.Close()
		text, err = io.ReadAll(io.LimitReader(reply.Body, maxReplyBytes))
	}
	if err != nil {
		return 0, nil, httperr.Cause(err)
	}
	return reply.StatusCode, text, nil
}

// encode returns the JSON of a value of this package's own types, which always have one.
func encode(v any) []byte {
	text, _ := json.Marshal(v)
	return text
}

// hit is a document that was asked for or found. Each request says which fields it wants.
type hit struct {
	ID      string          `json:"_id"`
	Found   bool            `json:"found"`
	Version int64           `json:"_version"`
	SeqNo   int64           `json:"_seq_no"`
	Term    int64           `json:"_primary_term"`
	Source  json.RawMessage `json:"_source"`
	Error   *cause          `json:"error"`
}

// get reads documents as they are now, whether or not a search would find them yet.
func (s *Sink) get(ctx context.Context, index string, ids []string, withSource bool) ([]hit, error) {
	path := fmt.Sprintf("%s/_mget?_source=%t&filter_path=docs.found,docs._version,docs._seq_no,docs._primary_term,"+
		"docs._source,docs.error.type", index, withSource)
	return s.getMany(ctx, path, map[string][]string{"ids": ids}, len(ids))
}

// getMany asks for so many documents. It refuses an answer in which one could not be looked for,
// since that might pass for one that is absent.
func (s *Sink) getMany(ctx context.Context, path string, request any, want int) ([]hit, error) {
	var reply struct{ Docs []hit }
	if err := s.call(ctx, http.MethodPost, path, encode(request), &reply); err != nil {
		return nil, err
	} else if len(reply.Docs) != want {
		return nil, errNoServer
	}
	for _, h := range reply.Docs {
		switch {
		case h.Error == nil:
		case h.Error.Type == "security_exception", h.Error.Type == "index_closed_exception":
			return nil, newServerError(http.StatusForbidden, *h.Error).explain()
		case h.Error.Type == indexNotFound:
			return nil, newServerError(http.StatusNotFound, *h.Error).explain()
		default:
			return nil, newServerError(http.StatusServiceUnavailable, *h.Error).explain()
		}
	}
	return reply.Docs, nil
}

func (s *Sink) refresh(ctx context.Context, index string) error {
	var reply struct {
		Shards shards `json:"_shards"`
	}
	if err := s.call(ctx, http.MethodPost, index+"/_refresh", nil, &reply); err != nil {
		return err
	} else if reply.Shards.Failed > 0 {
		return errShards
	}
	return nil
}

// shards says how much of an index has answered.
type shards struct{ Total, Successful, Failed int }

var errShards = failure.Outage(errors.New("some shards of an index do not answer"))

// count returns how many documents a search would find, or at least one of them if any will do.
func (s *Sink) count(ctx context.Context, index string, anyWillDo bool) (int64, error) {
	path := index + "/_count"
	if anyWillDo {
		path += "?terminate_after=1"
	}
	var reply struct {
		Count  int64
		Shards shards `json:"_shards"`
	}
	err := s.call(ctx, http.MethodGet, path, nil, &reply)
	if err == nil && reply.Shards.Successful < reply.Shards.Total {
		err = errShards
	}
	return reply.Count, err
}

// scroll passes on the ID and the version of every document that an index has now, a page at a time.
func (s *Sink) scroll(ctx context.Context, index string, each func([]hit) error) error {
	const options = "?scroll=5m&filter_path=_scroll_id,_shards,hits.hits._id,hits.hits._version"
	if err := s.refresh(ctx, index); err != nil {
		return err
	}
	var cursor string
	defer func() { s.endScroll(ctx, cursor) }()
	path, body := index+"/_search"+options, []byte(`{"size":2000,"sort":["_doc"],"_source":false,"version":true}`)
	for {
		var page struct {
			Cursor string `json:"_scroll_id"`
			Shards shards `json:"_shards"`
			Hits   struct{ Hits []hit }
		}
		if err := s.call(ctx, http.MethodPost, path, body, &page); err != nil {
			return err
		}
		if cursor = page.Cursor; page.Shards.Successful < page.Shards.Total {
			return errShards
		} else if len(page.Hits.Hits) == 0 {
			return nil
		}
		if err := each(page.Hits.Hits); err != nil {
			return err
		}
		path, body = "_search/scroll"+options, encode(map[string]string{"scroll_id": cursor})
	}
}

func (s *Sink) endScroll(ctx context.Context, cursor string) {
	if cursor == "" {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	// A scroll that is not ended expires by itself.
	_ = s.call(ctx, http.MethodDelete, "_search/scroll", encode(map[string]string{"scroll_id": cursor}), nil)
}
