package searchsink

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net/http"
	"time"
)

// A tombstone is the sink's own record of a delete, with the delete's version. The server forgets
// that version after a minute, or when a shard moves, and an older write would then bring the document back.
const (
	// tombstoneLife is longer than any change stream's retention, and so than any rewind.
	tombstoneLife = 31 * 24 * time.Hour
	purgeInterval = time.Hour
)

// tombstoneID is a hash, so that nothing of a deleted row stays.
func tombstoneID(index, id string) string {
	sum := sha256.Sum256([]byte(index + "/" + id))
	return base64.RawURLEncoding.EncodeToString(sum[:18])
}

func (s *Sink) addDelete(b *bulk, index, id string, version int64) {
	tombstone := target{Index: s.tombstoneIndex(), ID: tombstoneID(index, id), Version: version, VersionType: notOlder}
	b.add("index", tombstone, fmt.Appendf(nil, `{"index":%q,"at":%d}`, index, version))
	b.add("delete", target{Index: index, ID: id, Version: version, VersionType: notOlder}, nil)
}

// deletions returns the version at which each document was last deleted, or zero. A delete that comes between
// this and the write is one that the server still remembers.
//
// It fails if the index is missing, which a write would create with a mapping of the server's own guessing.
func (s *Sink) deletions(ctx context.Context, index string, docs []document) ([]int64, error) {
	wanted := make([]target, 0, len(docs)+1)
	for _, d := range docs {
		wanted = append(wanted, target{Index: s.tombstoneIndex(), ID: tombstoneID(index, d.id)})
	}
	wanted = append(wanted, target{Index: index, ID: "%none"})
	var reply struct{ Docs []hit }
	const path = "_mget?_source=false&filter_path=docs.found,docs._version,docs.error.type"
	err := s.call(ctx, http.MethodPost, path, encode(map[string][]target{"docs": wanted}), &reply)
	if err == nil {
		err = checkHits(reply.Docs, len(wanted))
	}
	if missingIndex(err) {
		if err := s.createOwnIndexes(ctx); err != nil {
			return nil, err
		}
	}
	if err != nil {
		return nil, err
	}
	versions := make([]int64, len(docs))
	for i := range versions {
		versions[i] = reply.Docs[i].Version
	}
	return versions, nil
}

// deletedSince reports whether the sink has deleted any of an index's documents after a time.
func (s *Sink) deletedSince(ctx context.Context, index string, since time.Time) (bool, error) {
	if err := s.refresh(ctx, s.tombstoneIndex()); err != nil {
		return false, err
	}
	const query = `{"query":{"bool":{"filter":[{"term":{"index":%q}},{"range":{"at":{"gt":%d}}}]}}}`
	n, err := s.count(ctx, s.tombstoneIndex(), fmt.Appendf(nil, query, index, since.UnixNano()), true)
	return n > 0, err
}

// purgeTombstones now and then removes some of those that no change can be older than, once all up to a time are confirmed.
func (s *Sink) purgeTombstones(ctx context.Context, tables []string, through time.Time) error {
	if through.Sub(time.Unix(s.lastPurge.Load(), 0)) < purgeInterval {
		return nil
	}
	indexes := make([]string, len(tables))
	for i, table := range tables {
		indexes[i] = s.Index(table)
	}
	const (
		most  = 5000
		query = `{"max_docs":%d,"query":{"bool":{"filter":[{"terms":{"index":%s}},{"range":{"at":{"lt":%d}}}]}}}`
	)
	var reply struct{ Deleted int }
	body := fmt.Appendf(nil, query, most, encode(indexes), through.Add(-tombstoneLife).UnixNano())
	err := s.call(ctx, http.MethodPost, s.tombstoneIndex()+"/_delete_by_query?conflicts=proceed&refresh=true",
		body, &reply)
	if missingIndex(err) {
		return s.createOwnIndexes(ctx)
	}
	if err == nil && reply.Deleted < most {
		s.lastPurge.Store(through.Unix())
	}
	return err
}
