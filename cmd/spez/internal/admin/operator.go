package admin

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"
)

const signedIn = "in"

// isToken compares hashes, so that the time it takes tells neither the token nor its length.
func (s *Server) isToken(given string) bool {
	got, want := sha256.Sum256([]byte(given)), sha256.Sum256([]byte(s.cfg.Token))
	return subtle.ConstantTimeCompare(got[:], want[:]) == 1 && s.cfg.Token != ""
}

// access takes only a bearer token, since no browser adds one to another site's request.
func (s *Server) access(r *http.Request) string {
	if token, ok := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer "); ok && s.isToken(token) {
		return signedIn
	} else if s.cfg.Token != "" {
		return "out"
	}
	return "none"
}

// outcome is the answer to an action, and to any request that fails.
type outcome struct {
	Result
	Error string `json:"error,omitempty"`
}

func (s *Server) guard(next http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		switch s.access(r) {
		case signedIn:
			next(w, r)
		case "none":
			reply(w, http.StatusForbidden, outcome{Error: "this console is read-only: set adminToken"})
		default:
			w.Header().Set("WWW-Authenticate", "Bearer")
			reply(w, http.StatusUnauthorized, outcome{Error: "sign in with the adminToken"})
		}
	}
}

// guardProfile also takes the token as a password, which is all that `go tool pprof` and a link can give.
func (s *Server) guardProfile(next http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); s.access(r) == "out" && !s.isToken(password) {
			w.Header().Set("WWW-Authenticate", `Basic realm="Spez profiles"`)
			http.Error(w, "give the adminToken as the password, with any user name", http.StatusUnauthorized)
			return
		}
		next(w, r)
	}
}

// lists keeps the answers of one period, so that pages which show the same list share its read.
type lists struct {
	mu      sync.Mutex
	period  time.Time
	answers map[listID]func() (int, json.RawMessage)
}

type listID struct {
	path     string
	signedIn bool
	Query
}

func (l *lists) get(id listID, read func() (int, json.RawMessage)) (int, json.RawMessage) {
	l.mu.Lock()
	if period := time.Now().Truncate(readEvery); !period.Equal(l.period) {
		l.period, l.answers = period, map[listID]func() (int, json.RawMessage){}
	}
	if l.answers[id] == nil {
		l.answers[id] = sync.OnceValues(read)
	}
	answer := l.answers[id]
	l.mu.Unlock()
	return answer()
}

func (l *lists) forget() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.period = time.Time{}
}

func serveList[T any](s *Server, read func(context.Context, Query) (Page[T], error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		get := r.URL.Query().Get
		id := listID{r.URL.Path, s.access(r) == signedIn, Query{Queue: get("queue")}}
		if id.signedIn { // others cannot make it read more by varying the query
			id.Query = Query{
				Feed: get("feed"), Table: get("table"), Key: get("key"), After: get("after"), Count: get("count") != "",
				Queue: get("queue"), State: get("state"), Kind: get("kind"), Group: get("group"), Tenant: get("tenant"),
			}
		}
		code, answer := s.lists.get(id, func() (int, json.RawMessage) {
			ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), readTimeout)
			defer cancel()
			page, err := search(ctx, read, id.Query)
			if err == nil {
				var text []byte
				if text, err = json.Marshal(page); err == nil {
					return http.StatusOK, text
				}
			}
			failed := outcome{Error: "the list cannot be read"}
			if id.signedIn {
				failed.Error = describeFailure(err)
			}
			text, _ := json.Marshal(failed) // numbers and strings
			return http.StatusBadGateway, text
		})
		reply(w, code, answer)
	}
}

// search reads a list. A key may have spaces around it, but more often they were pasted with it.
func search[T any](ctx context.Context, read func(context.Context, Query) (Page[T], error), q Query) (Page[T], error) {
	page, err := read(ctx, q)
	page.Key = q.Key
	if trimmed := strings.TrimSpace(q.Key); err == nil && len(page.Items)+page.Total == 0 && trimmed != q.Key {
		q.Key = trimmed
		return search(ctx, read, q)
	}
	return page, err
}

// ofKnownQueue keeps a request that needs no token from making the server read and cache without bound.
func (s *Server) ofKnownQueue(next http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		named := func(q Queue) bool { return q.Name == r.URL.Query().Get("queue") }
		if !slices.ContainsFunc(s.look(r.Context()).queues.value, named) {
			reply(w, http.StatusNotFound, outcome{Error: "there is no such queue here"})
			return
		}
		next(w, r)
	}
}

// serveSchedules shows their keys only to an operator.
func (s *Server) serveSchedules(w http.ResponseWriter, r *http.Request) {
	serveList(s, func(ctx context.Context, q Query) (Page[Schedule], error) {
		page, err := s.cfg.Store.Schedules(ctx, q)
		if s.access(r) != signedIn {
			for i := range page.Items {
				page.Items[i].Key = ""
			}
		}
		return page, err
	})(w, r)
}
