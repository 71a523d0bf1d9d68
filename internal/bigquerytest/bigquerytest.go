// Package bigquerytest stands in for BigQuery, which nothing local can run. It keeps tables'
// definitions, and holds a subscription's messages against the rules in Google's documentation.
package bigquerytest

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/api/bigquery/v2"
	"google.golang.org/api/option"
)

// Server has one dataset, whatever it is called.
type Server struct {
	// Host is its HOST:PORT, and Client reaches it.
	Host   string
	Client *bigquery.Service

	mu      sync.Mutex
	tables  map[string]*bigquery.Table
	rows    map[string]map[string]change // by table and key
	results [][]*bigquery.TableRow       // by job
	// writes counts the changes to tables, and limited the calls that are yet to meet a rate limit.
	writes, limited int
}

// change is the change to a row that has won.
type change struct {
	message  *pubsubpb.PubsubMessage
	sequence []uint64
	deleted  bool
}

// Start starts a server that ends with the test.
func Start(t testing.TB) *Server {
	s, mux := &Server{tables: map[string]*bigquery.Table{}, rows: map[string]map[string]change{}}, http.NewServeMux()
	mux.HandleFunc("/projects/{project}/datasets/{dataset}/tables/{table}", s.serve)
	mux.HandleFunc("POST /projects/{project}/datasets/{dataset}/tables", s.serve)
	mux.HandleFunc("POST /projects/{project}/queries", s.startQuery)
	mux.HandleFunc("GET /projects/{project}/queries/{job}", s.queryResults)
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	var err error
	if s.Client, err = bigquery.NewService(t.Context(), option.WithEndpoint(server.URL),
		option.WithoutAuthentication()); err != nil {
		t.Fatal(err)
	}
	s.Host = server.Listener.Addr().String()
	return s
}

func (s *Server) serve(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	given, table := &bigquery.Table{}, s.tables[r.PathValue("table")]
	_ = json.NewDecoder(r.Body).Decode(given) // a GET has no body
	switch {
	case s.limited > 0:
		s.limited--
		fail(w, http.StatusForbidden, "rateLimitExceeded")
		return
	case r.Method == http.MethodPost:
		s.writes++
		table, s.tables[given.TableReference.TableId] = given, given
		table.CreationTime, table.Etag = int64(s.writes), fmt.Sprint(s.writes)
		delete(s.rows, given.TableReference.TableId)
	case table == nil:
		fail(w, http.StatusNotFound, "notFound")
		return
	case r.Method == http.MethodPatch && cmp.Or(r.Header.Get("If-Match"), table.Etag) != table.Etag:
		fail(w, http.StatusPreconditionFailed, "conditionNotMet")
		return
	case r.Method == http.MethodPatch:
		if given.Schema != nil && !onlyAdds(table.Schema.Fields, given.Schema.Fields) {
			fail(w, http.StatusBadRequest, "invalid")
			return
		}
		s.writes++
		table.Schema, table.Description = cmp.Or(given.Schema, table.Schema), cmp.Or(given.Description, table.Description)
		table.Etag = fmt.Sprint(s.writes)
	}
	for _, f := range table.Schema.Fields { // the API answers with the older names
		f.Type = strings.NewReplacer("INT64", "INTEGER", "FLOAT64", "FLOAT", "BOOLEAN", "BOOLEAN", "BOOL",
			"BOOLEAN").Replace(f.Type)
	}
	table.NumRows = uint64(len(s.live(table.TableReference.TableId)))
	_ = json.NewEncoder(w).Encode(table)
}

// onlyAdds reports whether a patch keeps each column and its type, as it must.
func onlyAdds(old, patched []*bigquery.TableFieldSchema) bool {
	return len(patched) >= len(old) && slices.EqualFunc(old, patched[:len(old)],
		func(a, b *bigquery.TableFieldSchema) bool {
			return a.Name == b.Name && a.Type == b.Type
		})
}

func fail(w http.ResponseWriter, code int, reason string) {
	w.WriteHeader(code)
	fmt.Fprintf(w, `{"error": {"code": %d, "message": %q, "errors": [{"reason": %[2]q}]}}`, code, reason)
}

// Limit answers the next calls about tables as BigQuery does when they come too fast: with 403.
func (s *Server) Limit(calls int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.limited = calls
}

var (
	sequenceForm = regexp.MustCompile(`^[0-9A-Fa-f]{1,16}(/[0-9A-Fa-f]{1,16}){0,3}$`)
	numericForm  = regexp.MustCompile(`^-?\d{1,29}(\.\d{1,9})?$`)
	microsForm   = regexp.MustCompile(`:\d\d(\.\d{1,6})?Z$`)
)

// Apply applies messages as a subscription would, and returns an error for the first that BigQuery would refuse.
func (s *Server) Apply(table string, messages []*pubsubpb.PubsubMessage) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.rows[table] == nil {
		s.rows[table] = map[string]change{}
	}
	for _, m := range messages {
		fields := decode(m.Data)
		exact, _ := fields["_spez_exact"].(string)
		kind, _ := fields["_CHANGE_TYPE"].(string)
		sequence, _ := fields["_CHANGE_SEQUENCE_NUMBER"].(string)
		if kind != "UPSERT" && kind != "DELETE" || !sequenceForm.MatchString(sequence) {
			return fmt.Errorf("not a change: %.200s", m.Data)
		}
		row, key := change{message: m, deleted: kind == "DELETE"}, ""
		for part := range strings.SplitSeq(sequence, "/") {
			n, _ := strconv.ParseUint(part, 16, 64)
			row.sequence = append(row.sequence, n)
		}
		for _, name := range s.tables[table].TableConstraints.PrimaryKey.Columns {
			key += fmt.Sprintf("%q,", s.cell(table, name, fields[name]))
		}
		for _, f := range s.tables[table].Schema.Fields {
			if !holds(f, fields[f.Name]) {
				return fmt.Errorf("column %s of type %s cannot take %.200v", f.Name, f.Type, fields[f.Name])
			}
			// Pub/Sub does not say that it keeps an integer which a float would round.
			if n, err := strconv.ParseInt(fmt.Sprint(fields[f.Name]), 10, 64); err == nil && f.Type == "INTEGER" &&
				!row.deleted &&
				(n > 1<<53 || n < -1<<53) && decode([]byte(exact))[f.Name] != fmt.Sprint(n) {
				return fmt.Errorf("column %s has %d only as a number", f.Name, n)
			}
			delete(fields, f.Name)
		}
		if len(fields) > 2 {
			return fmt.Errorf("unknown fields among %v", slices.Sorted(maps.Keys(fields)))
		} else if slices.Compare(row.sequence, s.rows[table][key].sequence) >= 0 {
			s.rows[table][key] = row
		}
	}
	return nil
}

// holds takes no value for BYTES, of which the documentation gives no JSON form.
func holds(f *bigquery.TableFieldSchema, value any) bool {
	switch v := value.(type) {
	case nil:
		return f.Mode != "REQUIRED"
	case bool:
		return f.Type == "BOOLEAN"
	case json.Number:
		_, err := v.Int64()
		return f.Type == "FLOAT" || (f.Type == "INTEGER" || f.Type == "TIMESTAMP") && err == nil
	case string:
		_, notDate := time.Parse(time.DateOnly, v)
		_, notTime := time.Parse(time.RFC3339, v)
		return map[string]bool{
			"STRING": true, "DATE": notDate == nil, "TIMESTAMP": notTime == nil && microsForm.MatchString(v),
			"NUMERIC": numericForm.MatchString(v), "JSON": f.Type == "JSON" && json.Valid([]byte(v)),
		}[f.Type]
	}
	return false
}

// Rows returns the message that each of a table's rows comes from, by key.
func (s *Server) Rows(table string) []*pubsubpb.PubsubMessage {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.live(table)
}

// Truncate removes a table's rows, and keeps its definition and its creation time.
func (s *Server) Truncate(table string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.rows, table)
}

func (s *Server) live(table string) (messages []*pubsubpb.PubsubMessage) {
	for _, key := range slices.Sorted(maps.Keys(s.rows[table])) {
		if row := s.rows[table][key]; !row.deleted {
			messages = append(messages, row.message)
		}
	}
	return messages
}
