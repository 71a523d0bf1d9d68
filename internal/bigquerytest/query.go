package bigquerytest

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/api/bigquery/v2"
)

// pageRows is small, so that a test's results take several pages.
const pageRows = 2

// sweepQuery is the one query that the server knows: the keys of the rows that are older than a mark.
var sweepQuery = regexp.MustCompile("^SELECT `(.+)` FROM `.+\\.([^.]+)` WHERE IFNULL\\(SUBSTR\\(_spez_id, 21\\), " +
	"''\\) < '(\\w+)'$")

func (s *Server) startQuery(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var req bigquery.QueryRequest
	_ = json.NewDecoder(r.Body).Decode(&req) // an empty query is refused below
	parts := sweepQuery.FindStringSubmatch(req.Query)
	if parts == nil || req.UseLegacySql == nil || *req.UseLegacySql {
		fail(w, http.StatusBadRequest, "invalidQuery")
		return
	}
	var found []*bigquery.TableRow
	for _, key := range slices.Sorted(maps.Keys(s.rows[parts[2]])) {
		row := s.rows[parts[2]][key]
		fields := decode(row.message.Data)
		if id, _ := fields["_spez_id"].(string); !row.deleted && id[min(len(id), 20):] < parts[3] {
			found = append(found, s.cells(parts[2], strings.Split(parts[1], "`, `"), fields))
		}
	}
	s.results = append(s.results, found)
	job := &bigquery.JobReference{ProjectId: r.PathValue("project"), JobId: fmt.Sprint(len(s.results) - 1)}
	_ = json.NewEncoder(w).Encode(bigquery.QueryResponse{JobReference: job})
}

func decode(data []byte) (fields map[string]any) {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	_ = decoder.Decode(&fields) // what is no object has no fields
	return fields
}

// cells returns some of a row's columns as a query does: as text, and a time in microseconds.
func (s *Server) cells(table string, columns []string, fields map[string]any) *bigquery.TableRow {
	row := &bigquery.TableRow{}
	for _, name := range columns {
		row.F = append(row.F, &bigquery.TableCell{V: s.cell(table, name, fields[name])})
	}
	return row
}

func (s *Server) cell(table, column string, value any) string {
	isTime := slices.ContainsFunc(s.tables[table].Schema.Fields, func(f *bigquery.TableFieldSchema) bool {
		return f.Name == column && f.Type == "TIMESTAMP"
	})
	if t, err := time.Parse(time.RFC3339, fmt.Sprint(value)); err == nil && isTime {
		return fmt.Sprint(t.UnixMicro())
	}
	return fmt.Sprint(value)
}

func (s *Server) queryResults(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	job, err := strconv.Atoi(r.PathValue("job"))
	if err != nil || job >= len(s.results) || r.FormValue("formatOptions.useInt64Timestamp") != "true" {
		fail(w, http.StatusBadRequest, "invalid")
		return
	}
	from, _ := strconv.Atoi(r.FormValue("pageToken")) // the first page has none
	rows := s.results[job][from:]
	reply := bigquery.GetQueryResultsResponse{JobComplete: true, Rows: rows[:min(len(rows), pageRows)]}
	if len(rows) > pageRows {
		reply.PageToken = fmt.Sprint(from + pageRows)
	}
	_ = json.NewEncoder(w).Encode(reply)
}
