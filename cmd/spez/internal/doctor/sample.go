package doctor

import (
	"context"
	"slices"

	"github.com/spez/spez/cmd/spez/internal/feed"
)

// checkSamples tries each table's shaping on some of its rows. It returns a note for each, and the findings.
func (c Config) checkSamples(ctx context.Context, f *feed.Feed) (notes []string, found findings) {
	tables, _ := f.Tables(ctx) // checkSchemas reports a failure
	notes = make([]string, len(tables))
	var checks []check
	for i, name := range tables {
		if t := c.Settings.Table(name); t.Filter+t.When+t.TopicColumn+t.PayloadColumn == "" && len(t.AttributeColumns)+len(t.Embed) == 0 {
			continue
		}
		checks = append(checks, func(ctx context.Context) findings {
			v, err := f.Preview(ctx, name, 1)
			if err != nil {
				return problem(name, tryAgain, "its rows could not be sampled: %v", err)
			}
			notes[i] = name + ": " + feed.Summary(v)
			if v.Rejected > 0 {
				return warning(name, "mend the settings or the rows, which `spez preview` lists", "some rows would be rejected: %s", v.Rejects[0].Reason)
			}
			return nil
		})
	}
	found = runChecks(ctx, "samples", checks)
	return slices.DeleteFunc(notes, func(note string) bool { return note == "" }), found
}
