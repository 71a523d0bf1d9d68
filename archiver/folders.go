package archiver

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/storage"
	"google.golang.org/api/iterator"

	"github.com/spez/spez/internal/archive"
)

const (
	readerRole = "roles/storage.objectViewer"
	pageSize   = 1000
)

var errForeign = errors.New("it is not part of the archive's layout")

// folder holds one table's events of one day.
type folder struct {
	name, table string
	day         time.Time
}

// dayFolders returns the folders that can hold chosen events, by day.
func (p *pass) dayFolders(ctx context.Context) (map[time.Time][]folder, error) {
	tables, err := p.tableFolders(ctx)
	if err != nil {
		return nil, err
	}
	days := map[time.Time][]folder{}
	for _, table := range tables {
		names, err := p.subfolders(ctx, table.name)
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			day, ok := archive.DayOf(table.name, name)
			if !ok {
				if err := p.report(name, errForeign); err != nil {
					return nil, err
				}
			} else if !day.Before(archive.Day(p.cfg.From)) && (p.cfg.To.IsZero() || day.Before(p.cfg.To)) {
				days[day] = append(days[day], folder{name: name, table: table.table, day: day})
			}
		}
	}
	return days, nil
}

// tableFolders returns the folders of the chosen tables. Other folders beside
// them are none of ours: poison, or another archive with a longer prefix.
func (p *pass) tableFolders(ctx context.Context) ([]folder, error) {
	names, err := p.subfolders(ctx, p.location.Prefix)
	if err != nil {
		return nil, err
	}
	var all []folder
	for _, name := range names {
		if table, ok := p.location.TableOf(name); ok {
			all = append(all, folder{name: name, table: table})
		}
	}
	if len(p.cfg.Tables) == 0 {
		return all, nil
	}
	var chosen []folder
	for _, table := range p.cfg.Tables {
		i := slices.IndexFunc(all, func(f folder) bool { return f.table == table })
		if i < 0 { // GoogleSQL ignores case
			i = slices.IndexFunc(all, func(f folder) bool { return strings.EqualFold(f.table, table) })
		}
		if i < 0 {
			p.cfg.Logger.WarnContext(ctx, "the archive has no events of this table", "table", table, "archive", p.location.String())
		} else if !slices.Contains(chosen, all[i]) {
			chosen = append(chosen, all[i])
		}
	}
	return chosen, nil
}

// subfolders lists a folder that should hold nothing else.
func (p *pass) subfolders(ctx context.Context, parent string) (names []string, err error) {
	err = p.list(ctx, parent, "/", func(page []*storage.ObjectAttrs) error {
		for _, attrs := range page {
			if attrs.Prefix != "" {
				names = append(names, attrs.Prefix)
			} else if err := p.report(attrs.Name, errForeign); err != nil {
				return err
			}
		}
		return nil
	})
	return names, err
}

// list passes on a listing page by page, each fetched under a deadline of its own.
func (p *pass) list(ctx context.Context, prefix, delimiter string, use func([]*storage.ObjectAttrs) error) error {
	query := &storage.Query{Prefix: prefix, Delimiter: delimiter, Projection: storage.ProjectionNoACL}
	for token := ""; ; {
		var page []*storage.ObjectAttrs
		call, cancel := context.WithTimeout(ctx, callTimeout)
		next, err := iterator.NewPager(p.bucket.Objects(call, query), pageSize, token).NextPage(&page)
		cancel()
		if err != nil {
			return p.location.Explain("read from", readerRole, err)
		}
		// The console and gcsfuse make an empty object to stand for a folder.
		page = slices.DeleteFunc(page, func(o *storage.ObjectAttrs) bool { return o.Size == 0 && strings.HasSuffix(o.Name, "/") })
		if err := use(page); err != nil || next == "" {
			return err
		}
		token = next
	}
}
