package postgressink_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/pgtest"
	"github.com/spez/spez/internal/proctest"
)

func TestConstraintsHold(t *testing.T) {
	onOneServer(t, map[string]func(*testing.T, *pgtest.Server){
		"with a cascade":       tradesWith(`SELECT`, "ON DELETE CASCADE"),
		"or nothing cascades":  brokenCascade,
		"and the lag grows":    heldCopyLags,
		"also in a first fill": heldFirstFillLags,
	})
}

func TestLongConstraintsHold(t *testing.T) {
	proctest.Long(t)
	onOneServer(t, map[string]func(*testing.T, *pgtest.Server){
		"with no action":      tradesWith(`ALTER TABLE "Users" ALTER "Email" SET NOT NULL, ADD CHECK ("Seat" BETWEEN 0 AND 39)`, ""),
		"with NOT NULL too":   tradesWith(`ALTER TABLE "Users" ALTER "Email" SET NOT NULL, ALTER "Seat" SET NOT NULL`, "ON DELETE RESTRICT"),
		"or the feed is held": brokenConstraints,
	})
}

func newShop(t *testing.T, server *pgtest.Server) *rig {
	// The children come first, and so does their snapshot.
	return newRig(t, server, "Posts,Users",
		"CREATE TABLE Users (ID INT64, Email STRING(MAX), Seat INT64) PRIMARY KEY (ID)",
		"CREATE TABLE Posts (ID INT64, UserID INT64) PRIMARY KEY (ID)")
}

// tradesWith adds constraints before the first snapshot. Rows then trade unique values, and parents come and go with their children.
func tradesWith(more, action string) func(*testing.T, *pgtest.Server) {
	return func(t *testing.T, server *pgtest.Server) {
		r, random := newShop(t, server), rand.New(rand.NewPCG(24, 2))
		r.create()
		r.exec(`CREATE UNIQUE INDEX ON "Users" (lower("Email")); ALTER TABLE "Users" ADD UNIQUE ("Seat"), ADD mine serial;
			ALTER TABLE "Posts" ADD FOREIGN KEY ("UserID") REFERENCES "Users" ` + action + "; " + more)
		deal := func(first int) (writes []*spanner.Mutation) {
			for i, n := range random.Perm(40) {
				writes = append(writes, put("Users", "ID,Email,Seat", first+i, fmt.Sprint(n, "@example.com"), n))
			}
			return writes
		}
		writes := deal(0)
		for i := range 40 {
			writes = append(writes, put("Posts", "ID,UserID", i, i))
		}
		r.apply(writes...)
		p := r.start()
		p.wait()
		const theirs = `SELECT mine FROM "Users" WHERE "ID" >= 3 AND "ID" < 40 ORDER BY "ID"`
		before := r.query(theirs)
		for first := 1; first <= 3; first++ {
			r.apply(append(deal(first), remove("Users", first-1), remove("Posts", first-1), put("Posts", "ID,UserID", first+39, first+39))...)
			if first%2 == 0 {
				p.wait()
			}
		}
		must(0, p.Feed().Resync(t.Context(), "Users"))
		r.apply(deal(3)...)
		r.expectVerified(p, 40)
		slices.Reverse(r.cfg.Tables)
		r.expectVerified(p, 40)
		r.expect(theirs, before)
		if r.log.has("activity=copy") || r.log.has("activity=send") || r.rejects() != nil {
			t.Errorf("the feed was held, or rejected %q", r.rejects())
		}
	}
}

func brokenConstraints(t *testing.T, server *pgtest.Server) {
	r := newShop(t, server)
	r.apply(put("Users", "ID,Email,Seat", 1, "secret@example.com", 1), put("Posts", "ID,UserID", 1, 1))
	r.once()
	r.exec(`ALTER TABLE "Users" ADD CONSTRAINT one_each UNIQUE ("Email"), ADD CONSTRAINT seated CHECK ("Seat" > 0);
		ALTER TABLE "Posts" ADD CONSTRAINT owned FOREIGN KEY ("UserID") REFERENCES "Users"`)
	for i, c := range []struct {
		breaks, mends *spanner.Mutation
		name, row     string
	}{
		{put("Users", "ID,Email", 2, "secret@example.com"), put("Users", "ID,Email", 2, "other"), "one_each", "Users ID=2"},
		{put("Users", "ID,Seat", 1, -1), put("Users", "ID,Seat", 1, 2), "seated", "Users ID=1"},
		{put("Posts", "ID,UserID", 2, 9), remove("Posts", 2), "owned", "Posts ID=2"},
	} {
		r.apply(c.breaks, put("Users", "ID", 100+i), put("Posts", "ID,UserID", 100+i, 100+i))
		wantError(t, r.tryOnce(), "constraint "+c.name, "at row "+c.row+":")
		r.expect(fmt.Sprint(`SELECT count(*) FROM "Posts" WHERE "ID" = `, 100+i), "0")
		r.expectComplete(true)
		r.apply(c.mends)
	}
	r.once()
	r.expect(`SELECT "ID" FROM "Posts" ORDER BY 1`, "1 100 101 102")
	if r.log.has("secret") || r.rejects() != nil {
		t.Errorf("the log has a value, or rows were rejected: %q", r.rejects())
	}
}

func brokenCascade(t *testing.T, server *pgtest.Server) {
	r := newShop(t, server)
	r.apply(put("Users", "ID", 1), put("Posts", "ID,UserID", 1, 1))
	r.once()
	r.exec(`ALTER TABLE "Posts" ADD FOREIGN KEY ("UserID") REFERENCES "Users" ON DELETE CASCADE`)
	r.apply(remove("Users", 1))
	wantError(t, r.tryOnce(), "would change rows that the source keeps", "Users ID=1")
	r.expect(`SELECT count(*) FROM "Posts"`, "1")
}

// The sink confirms what it has staged, so the positions of a copy that is held go on.
func heldCopyLags(t *testing.T, server *pgtest.Server) {
	r := newShop(t, server)
	r.once()
	r.lagsWhenHeld(t)
}

func heldFirstFillLags(t *testing.T, server *pgtest.Server) {
	r := newShop(t, server)
	r.create()
	r.lagsWhenHeld(t)
}

func (r *rig) lagsWhenHeld(t *testing.T) {
	r.exec(`ALTER TABLE "Users" ADD CHECK ("Seat" > 0)`)
	r.apply(put("Users", "ID,Seat", 1, -1))
	p := r.start()
	proctest.Eventually(t, "the copy lags behind the positions", func() bool {
		status, positions := must(p.Feed().Status(t.Context())), time.Duration(0)
		for _, u := range status.Units {
			positions = max(positions, u.Lag)
		}
		return min(status.ByTable["Users"].CopyLag, p.Progress()[1].Lag) > positions+time.Second
	})
}
