package state

import (
	"cmp"
	"slices"
	"strings"
)

// ScopeMark begins the [Replica.Scope] of every release but the first, which knows neither ranges nor shaping.
const ScopeMark = "2:"

// FirstRelease returns a live replica of the first release, or "".
func (v *View) FirstRelease() string {
	for _, r := range v.Replicas {
		if r.LiveAt(v.Time) && !strings.HasPrefix(r.Scope, ScopeMark) {
			return r.ID
		}
	}
	return ""
}

// Live reports whether a replica's lease holds.
func (v *View) Live(replica string) bool {
	return slices.ContainsFunc(v.Replicas, func(r Replica) bool { return r.ID == replica && r.LiveAt(v.Time) })
}

// Shaping says how a feed filters, hashes and routes a table. It is zero if it does none of that.
type Shaping struct {
	Digest string `json:"digest"`
	// Replica has that digest. While it lives, one with another may only put itself down as its Rival.
	Replica string `json:"replica"`
	Rival   string `json:"rival,omitempty"`
}

// Mixed reports whether two live replicas shape the table differently.
func (s Shaping) Mixed(v *View) bool { return v.Live(s.Replica) && v.Live(s.Rival) }

// Seen returns the record after a replica has held it against its own digest.
func (s Shaping) Seen(v *View, self, digest string) Shaping {
	if !v.Live(s.Rival) {
		s.Rival = ""
	}
	switch held := s.Replica != self && v.Live(s.Replica); {
	case held && digest != s.Digest:
		s.Rival = cmp.Or(s.Rival, self)
	case held:
	case digest == "":
		return Shaping{}
	case digest != s.Digest:
		return Shaping{digest, self, v.FirstRelease()}
	default:
		return Shaping{digest, self, cmp.Or(s.Rival, v.FirstRelease())}
	}
	return s
}
