package soak

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/spez/spez/poller"
)

// operatorSteps are what people do to a running system. They are spread over the soak.
var operatorSteps = []func(*soak){
	(*soak).addColumn,
	(*soak).recordOnlyWhatChanged,
	(*soak).runWithAnotherTopic,
	(*soak).dropShardIndex,
	(*soak).disturbOutside,
	(*soak).unwatchTable,
	(*soak).watchTable,
	(*soak).dropExcludedColumn,
	(*soak).switchSinkAndBack,
	(*soak).createDescendingShardIndex,
	(*soak).rewindTopics,
}

func (s *soak) ddl(statement string) { s.must(s.ApplyDDL(s.t.Context(), statement)) }

func (s *soak) addColumn() {
	s.ddl("ALTER TABLE accounts ADD COLUMN extra " + s.dialect.Pick("INT64", "bigint"))
}

func (s *soak) recordOnlyWhatChanged() {
	s.ddl("ALTER CHANGE STREAM changes SET " + s.dialect.Pick("OPTIONS ", "") + "(value_capture_type = 'OLD_AND_NEW_VALUES')")
}

func (s *soak) dropExcludedColumn() { s.ddl("ALTER TABLE accounts DROP COLUMN " + secret) }
func (s *soak) dropShardIndex()     { s.ddl("DROP INDEX accounts_by_shard") }
func (s *soak) unwatchTable()       { s.ddl("ALTER CHANGE STREAM changes SET FOR spare") }
func (s *soak) watchTable()         { s.ddl("ALTER CHANGE STREAM changes SET FOR accounts") }

func (s *soak) createDescendingShardIndex() {
	s.ddl("CREATE INDEX accounts_by_shard ON accounts (shard, changed DESC" + s.dialect.Pick(")", " NULLS LAST)"))
}

// operator returns a handle on a feed, with its events going to a topic or queue of some name.
func (s *soak) operator(f feed, destination string) *poller.Poller {
	p, err := f.poller(s.Spanner, s.PubSub, s.outside.sinks, destination)
	s.must(err)
	return p
}

// A run with another topic must be refused. If it were not, its rows would be lost.
func (s *soak) runWithAnotherTopic() {
	s.must(s.Subscribe(s.t.Context(), "scratch", "scratch"))
	for _, f := range topicFeeds() {
		ctx, cancel := context.WithTimeout(s.t.Context(), 10*lease)
		if err := s.operator(f, "scratch").Run(ctx); !needsOperator(err) {
			s.t.Errorf("feed %s ran with another topic: %v", f.name, err)
		}
		cancel()
	}
}

func (s *soak) switchSinkAndBack() {
	for _, f := range feeds {
		s.must(errors.Join(s.operator(f, "scratch").Feed().SwitchSink(s.t.Context()), s.operator(f, f.name).Feed().SwitchSink(s.t.Context())))
	}
}

func topicFeeds() []feed {
	return slices.DeleteFunc(slices.Clone(feeds), func(f feed) bool { return f.queue })
}

// A queue would get the rewound changes twice, as it was told to.
func (s *soak) rewindTopics() {
	for _, f := range append(topicFeeds(), outsideFeeds...) {
		earliest := slices.MinFunc(s.status(f).Units, func(a, b poller.UnitStatus) int { return a.Position.Compare(b.Position) }).Position
		if to := earliest.Add(-time.Second); to.After(s.start) {
			_, err := s.operator(f, f.name).Feed().Rewind(s.t.Context(), to)
			s.must(err)
		}
	}
}

// mendGaps checks that each stream's feed has noticed when the table was not watched,
// and has it send the table again. It returns the gaps by feed.
func (s *soak) mendGaps(c *chaos) map[string][]poller.Gap {
	s.awaitFeeds(c, "the gap is on record", func(st poller.Status) bool {
		if isCopy(st.Destinations["accounts"]) {
			return len(st.Gaps) == 0
		}
		return st.ChangeStream == "" && len(st.Gaps) == 0 || len(st.Gaps) == 1 && !st.Gaps[0].To.IsZero()
	})
	gaps := map[string][]poller.Gap{}
	for _, f := range allFeeds() {
		gaps[f.name] = s.status(f).Gaps
		_, err := s.operator(f, f.name).Feed().ResendGaps(s.t.Context())
		s.must(err)
	}
	return gaps
}
