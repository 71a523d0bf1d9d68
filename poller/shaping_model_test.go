package poller_test

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"math/rand/v2"
	"regexp"
	"strings"
	"sync"
	"testing"

	"cloud.google.com/go/spanner"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

var (
	hashKey = []byte("sixteen bytes or more")
	german  = poller.Where(func(row struct{ Color spanner.NullString }) bool { return row.Color.StringVal == "secret-DE" })

	base64Run = regexp.MustCompile(`[A-Za-z0-9+/]{8,}=*`)
)

func hashOf(text string) string {
	h := hmac.New(sha256.New, hashKey)
	h.Write([]byte(text))
	return fmt.Sprintf("%x", h.Sum(nil))
}

// holds reports whether text has a word, as it is or under any layers of base64.
func holds(text, word string) bool {
	for _, run := range base64Run.FindAllString(text, -1) {
		if inner, err := base64.StdEncoding.DecodeString(run); err == nil && holds(string(inner), word) {
			return true
		}
	}
	return strings.Contains(text, word)
}

// Every value that must stay has "secret" in it: the hashed key and card, the country
// that is filtered on and excluded, and the names of all other countries' customers.
func TestLongAFilteredFeedFoldsToTheMatchingRowsAndLeaksNothing(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	for seed, captureType := range []string{"NEW_VALUES", "NEW_ROW_AND_OLD_VALUES"} {
		t.Run(captureType, func(t *testing.T) {
			t.Parallel()
			s := newStack(t, speztest.Config{}, "CREATE TABLE "+items+" (ID STRING(MAX), Color STRING(MAX), Name STRING(MAX), Card STRING(MAX)) PRIMARY KEY (ID)")
			out, random, want, version := s.outlet(sinkKinds[seed]), rand.New(rand.NewPCG(uint64(seed), 14)), map[string]string{}, 0
			write := func(n int) {
				var writes []*spanner.Mutation
				for _, row := range random.Perm(400)[:n] {
					id, country := fmt.Sprint("secret-", row), []spanner.NullString{{StringVal: "secret-DE", Valid: true}, {StringVal: "secret-FR", Valid: true}, {}}[random.IntN(3)]
					version++
					name := fmt.Sprint("secret-name-", version)
					if delete(want, hashOf(id)); random.IntN(5) == 0 {
						writes = append(writes, spanner.Delete(items, spanner.Key{id}))
						continue
					} else if country.StringVal == "secret-DE" {
						name = fmt.Sprint("public-name-", version)
						want[hashOf(id)] = name
					}
					writes = append(writes, spanner.InsertOrUpdate(items, []string{"ID", "Color", "Name", "Card"}, []any{id, country, name, "secret-card"}))
				}
				s.apply(writes...)
			}
			write(400)
			s.ddl(createStream(googleSQL, "changes", items, captureType))

			var mu sync.Mutex
			var left strings.Builder
			for _, caller := range []string{"victim", "last"} {
				s.Inject(speztest.Fault{Caller: caller, Match: func(c speztest.Call) bool {
					if mu.Lock(); c.Method == "Publish" || c.Method == "Commit" || c.Method == "CreateSchema" {
						left.WriteString(protojson.Format(c.Request))
					}
					mu.Unlock()
					return false
				}})
			}
			j, calls := s.job(), s.counter(sends)
			j.Stream, j.Snapshot, j.German, j.Queue = "changes", true, true, seed == 1
			j.Tables = []poller.Table{{
				Name: items, BatchSize: 5, OldValues: true, ExcludeColumns: []string{"Color"},
				HashColumns: []string{"ID", "Card"}, HashKey: hashKey, AttributeColumns: []string{"ID", "Name"}, OrderingColumns: []string{"ID"},
			}}
			logs := ""
			for range 3 {
				victim := s.spawn("victim", j)
				for before := calls.Load(); calls.Load() < before+12; {
					write(10)
					awaitMore(t, s.counter(tagged("spez-state")), 1)
				}
				victim.Kill()
				logs += victim.Stdout() + victim.Stderr()
			}
			write(100)
			s.finish(j)

			events := out.collect()
			equal(t, "rows", fold(t, newest(events)), want)
			mu.Lock()
			defer mu.Unlock()
			equal(t, "whether the search finds what was sent", holds(left.String(), "public-name"), true)
			equal(t, "whether a secret left", holds(left.String()+logs, "secret"), false)
		})
	}
}
