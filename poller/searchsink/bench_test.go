package searchsink_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/internal/searchtest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/searchsink"
)

const batchRows = 200

var items = must(avro.NewSchema("", "items", []avro.Column{
	{Name: "ID", Type: "INT64", Key: true}, {Name: "Color", Type: "STRING"}, {Name: "Name", Type: "STRING"},
	{Name: "Timestamp", Type: "TIMESTAMP"},
}))

func batchFrom(first int) poller.Batch {
	b, now := poller.Batch{Schema: items, Feed: "bench"}, time.Now().UTC()
	for id := first; id < first+batchRows; id++ {
		row := must(structpb.NewList([]any{fmt.Sprint(id), "blue", "a name of ordinary length",
			now.Format(time.RFC3339Nano)}))
		e := event.Event{Op: event.Insert, CommitTime: now}
		e.ID = event.NewID(event.Change{Table: "items", Key: fmt.Append(nil, id), CommitTime: now})
		b.Events, b.Rows = append(b.Events, e), append(b.Rows, row.GetValues())
	}
	return b
}

// bareBulk posts a batch with no version, and reads nothing of the answer.
func bareBulk(client *http.Client, indexURL string, b poller.Batch) error {
	var body strings.Builder
	for _, row := range b.Rows {
		fmt.Fprintf(&body, `{"index":{"_id":"%s"}}`+"\n"+`{"ID":%[1]s,"Color":%q,"Name":%q,"Timestamp":%q}`+"\n",
			row[0].GetStringValue(), row[1].GetStringValue(), row[2].GetStringValue(), row[3].GetStringValue())
	}
	reply, err := client.Post(indexURL+"/_bulk", "application/x-ndjson", strings.NewReader(body.String()))
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	_, err = io.Copy(io.Discard, reply.Body)
	return err
}

// Both sides get their rows from memory, in the default batches and lanes, and fill an index of the same mapping.
func BenchmarkReachSearch(b *testing.B) {
	server, rows, rates := searchtest.Start(b), 100_000*benchkit.Scale(), map[string][]float64{}
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: event.DefaultLanes, DisableCompression: true}}
	for round := range benchkit.Rounds(5) + 1 {
		for _, side := range []string{"ours", "bare"} {
			sink := must(searchsink.New(searchsink.Config{URL: server.URL, Prefix: fmt.Sprint("bench-", side, round, "-")}))
			must(0, sink.Create(b.Context(), items))
			index, began := sink.Index("items"), time.Now()
			var lanes errgroup.Group
			lanes.SetLimit(event.DefaultLanes)
			for first := 0; first < rows; first += batchRows {
				lanes.Go(func() error {
					if side == "bare" {
						return bareBulk(client, server.URL+"/"+index, batchFrom(first))
					}
					return sink.Send(b.Context(), batchFrom(first))
				})
			}
			if must(0, lanes.Wait()); round > 0 { // the first warms the server up
				rates[side] = append(rates[side], float64(rows)/time.Since(began).Seconds())
			}
			server.Do(b, "POST", index+"/_refresh", "")
			if count := server.Do(b, "GET", index+"/_count", ""); !strings.Contains(count, fmt.Sprintf(`"count":%d,`, rows)) {
				b.Fatalf("%s: %s", side, count)
			}
			server.Do(b, "DELETE", index, "")
		}
	}
	benchkit.Ratio(b, "rows/s", benchkit.Median(rates["ours"]), benchkit.Median(rates["bare"]), benchkit.AtLeast(0.8))
}
