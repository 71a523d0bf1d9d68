package poller_test

import (
	"strings"
	"testing"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/poller"
)

func TestARowThatChangesItsTopicIsDeletedFromTheOldOne(t *testing.T) {
	t.Parallel()
	s, red, blue := itemsStack(t, googleSQL), &recorder{}, &recorder{}
	cfg := s.streamConfig(nil)
	cfg.Tables[0].TopicColumn, cfg.Tables[0].Topics = "Color", map[string]poller.Sink{"red": red, "blue": blue}
	for _, m := range []*spanner.Mutation{paint(1, "red", "a"), paint(1, "blue", "b"), rename(1, "c")} {
		s.apply(m)
	}
	s.once(cfg)
	equal(t, "red", story(red.all()), []string{"insert 1 a<", "delete 1 <"})
	equal(t, "blue", story(blue.all()), []string{"insert 1 b<", "update 1 c<"})
	noRepeats(t, append(red.all(), blue.all()...))
}

func TestADeleteDoesWithoutAnAttributeThatIsTooLong(t *testing.T) {
	t.Parallel()
	s, rec := itemsStack(t, googleSQL), &recorder{}
	s.apply(paint(1, "blue", strings.Repeat("x", 1025)))
	cfg := s.streamConfig(rec)
	cfg.Tables[0].AttributeColumns = []string{"Name", "Color"}
	s.apply(spanner.Delete(items, spanner.Key{1}))
	s.once(cfg)
	equal(t, "events", story(rec.all()), []string{"delete 1 <"})
	equal(t, "attributes", len(rec.all()[0].Extra), 1)
}

func TestADeleteWhoseRowBeforeHasExpiredPassesAFilter(t *testing.T) {
	t.Parallel()
	s, rec := itemsStack(t, googleSQL), &recorder{}
	s.apply(paint(1, "blue", "a"))
	cfg := s.streamConfig(rec)
	cfg.Tables[0].Filter, cfg.MissingColumns = blue, poller.Latest
	s.apply(spanner.Delete(items, spanner.Key{1}))
	s.expireVersions()
	s.once(cfg)
	equal(t, "events", story(rec.all()), []string{"delete 1 <"})
}
