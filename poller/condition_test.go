package poller_test

import (
	"testing"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/poller"
)

func TestWhenJudgesADeleteByTheRowBefore(t *testing.T) {
	t.Parallel()
	s, rec := itemsStack(t, googleSQL, createStream(googleSQL, "changes", items, "NEW_ROW")), &recorder{}
	cfg := s.streamConfig(rec)
	cfg.Tables[0].When = blue
	s.apply(paint(1, "blue", "a"), paint(2, "red", "b"), paint(3, nil, "c"))
	s.apply(spanner.Delete(items, spanner.AllKeys()))
	s.once(cfg)
	equal(t, "events", story(rec.all()), []string{"insert 1 a<", "delete 1 <"})
}

func TestWhereNeverGuessesAtANullThatItsFieldCannotShow(t *testing.T) {
	t.Parallel()
	s, rec := itemsStack(t, googleSQL), &recorder{}
	cfg := s.config(rec)
	cfg.Tables[0].Filter = poller.Where(func(row struct{ Color string }) bool { return row.Color != "red" })
	s.apply(paint(1, "blue", "a"), paint(2, nil, "b"))
	s.once(cfg)
	equal(t, "rows", column(rec.all(), "ID"), []string{"1"})

	cfg.Feed = "either"
	cfg.Tables[0].Filter = poller.Where(func(row painted) bool { return row.Color == "blue" || row.Name == "b" })
	wantError(t, s.tryOnce(cfg), "rejected")
}
