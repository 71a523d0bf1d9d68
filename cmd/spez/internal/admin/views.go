package admin

import (
	"cmp"
	"encoding/json"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"
)

// The most that one answer to the page holds.
const (
	pageRows     = 20
	sparkPoints  = 24
	maxAttention = 20
	maxPauses    = 5
	maxUnits     = 100
)

func reply[T any](w http.ResponseWriter, code int, v T) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(code)
	_ = json.NewEncoder(w).Encode(v) // fails only if the reader has left
}

// statusFile is status.json.
type statusFile struct {
	standing
	Tables []localTable `json:"tables"`
	Shared struct {
		Time     time.Time     `json:"time,omitzero"`
		Source   string        `json:"source"`
		Feeds    []Feed        `json:"feeds"`
		Tables   []SharedTable `json:"tables"`
		Replicas []Replica     `json:"replicas"`
		Queues   []Queue       `json:"queues"`
	} `json:"shared"`
}

func (s *Server) serveStatus(w http.ResponseWriter, r *http.Request) {
	p := s.look(r.Context())
	v := statusFile{standing: s.standing(p), Tables: p.local}
	v.Shared.Time, v.Shared.Feeds, v.Shared.Queues = p.feeds.time.UTC(), p.feeds.value, p.queues.value
	for _, f := range p.feeds.value {
		v.Shared.Tables, v.Shared.Replicas = append(v.Shared.Tables, f.Tables...), append(v.Shared.Replicas, f.Replicas...)
	}
	if len(p.feeds.value) == 1 {
		v.Shared.Source = p.feeds.value[0].Source
	}
	reply(w, http.StatusOK, v)
}

// view is what the page asks for every second.
type view struct {
	standing
	// Access is "none" without a token in the settings, and else "out" or "in".
	Access string `json:"access"`
	// Stored is unset for a process that shares no state.
	Stored bool `json:"stored"`
	// Counting is set while the queues are unknown, or their counts old.
	Counting      bool      `json:"counting"`
	SharedTime    time.Time `json:"shared_time,omitzero"`
	MoreAttention int       `json:"more_attention"`
	// Pauses are on every page, and so are left out of Attention.
	Pauses     []item         `json:"pauses"`
	MorePauses int            `json:"more_pauses"`
	Totals     totals         `json:"totals"`
	Feeds      []feedView     `json:"feeds"`
	Tables     part[row]      `json:"tables"`
	Queues     part[queueRow] `json:"queues"`
	// Table and Queue are those that the address names.
	Table *tableView `json:"table,omitempty"`
	Queue *queueRow  `json:"queue,omitempty"`
}

// part is a page of the Matches of a search, from the one at Offset.
type part[T any] struct {
	Items   []T `json:"items"`
	Offset  int `json:"offset"`
	Matches int `json:"matches"`
}

func partOf[T any](all []T, search, offset string, words func(T) string) part[T] {
	if search = strings.ToLower(strings.TrimSpace(search)); search != "" {
		all = slices.DeleteFunc(slices.Clone(all), func(e T) bool { return !strings.Contains(strings.ToLower(words(e)), search) })
	}
	from, _ := strconv.Atoi(offset) // anything else is the first page
	from = max(min(from, len(all)-1), 0) / pageRows * pageRows
	return part[T]{append([]T{}, all[from:min(from+pageRows, len(all))]...), from, len(all)}
}

type feedView struct {
	Feed
	Flags    string    `json:"flags"`
	Resends  bool      `json:"resends"`
	Rejected int64     `json:"rejected"`
	Replicas []Replica `json:"replicas"`
}

type tableView struct {
	row
	Detail    Detail `json:"detail"`
	MoreUnits int    `json:"more_units"`
	Attention []item `json:"attention"`
	Error     string `json:"error,omitempty"`
}

func (s *Server) serveView(w http.ResponseWriter, r *http.Request) {
	p, query := s.look(r.Context()), r.URL.Query()
	v := view{standing: s.standing(p), Access: s.access(r), Stored: s.cfg.Store != nil, SharedTime: p.feeds.time, Totals: p.totals}
	v.Counting = s.counting(p)
	v.Pauses, v.MorePauses = clip(pauses(v.Attention, query.Get("feed"), query.Get("queue")), maxPauses)
	v.Attention, v.MoreAttention = clip(slices.DeleteFunc(v.Attention, item.isPause), maxAttention)
	for _, f := range p.feeds.value {
		v.Feeds = append(v.Feeds, feedView{f, f.Flags, f.Resends, p.rejected[f.ID], f.Replicas})
	}
	v.Tables = partOf(p.rows, query.Get("tables"), query.Get("tables_from"), func(r row) string { return r.Name + " " + r.State })
	for i, r := range v.Tables.Items {
		v.Tables.Items[i].Points = thin(p.points[r.id()], sparkPoints)
	}
	v.Queues = partOf(p.queueRows, query.Get("queues"), query.Get("queues_from"), func(q queueRow) string { return q.Name + " " + q.State })
	if name := query.Get("queue"); name != "" {
		if i := slices.IndexFunc(p.queueRows, func(q queueRow) bool { return q.Name == name }); i >= 0 {
			q := p.queueRows[i]
			q.Attention = slices.DeleteFunc(slices.Clone(q.Attention), item.isPause)
			v.Queue = &q
		}
	}
	if i, found := p.byID[tableID{query.Get("feed"), query.Get("table")}]; found {
		if v.Table = p.tableView(p.rows[i]); v.Access == signedIn {
			v.Table.Error = p.rows[i].error
		}
	}
	reply(w, http.StatusOK, v)
}

// pauses picks the pauses among items. That of the feed or the queue which the page shows comes first.
func pauses(items []item, feed, queue string) (found []item) {
	for _, it := range items {
		switch {
		case !it.isPause():
		case it.Feed == feed && it.Queue == queue:
			found = slices.Insert(found, 0, it)
		default:
			found = append(found, it)
		}
	}
	return found
}

func (p *picture) tableView(r row) *tableView {
	r.Points = p.points[r.id()]
	f := p.feed(r.Feed)
	items := append(feedItems(f), tableItems(f, &r, p.feeds.time)...)
	v := &tableView{row: r, Detail: r.Detail, Attention: slices.DeleteFunc(items, item.isPause)}
	units := slices.Concat(r.Detail.Units, r.Detail.StreamUnits)
	if len(units) > maxUnits {
		slices.SortStableFunc(units, func(a, b Unit) int { return cmp.Compare(b.LagSeconds, a.LagSeconds) })
	}
	v.Detail.Units, v.MoreUnits = clip(units, maxUnits)
	return v
}

func clip[T any](all []T, n int) (first []T, more int) {
	n = min(n, len(all))
	return all[:n], len(all) - n
}
