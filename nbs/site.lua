-- show_doc puts a "source" link beside each definition. Until pyproject.toml names a repository, those lead nowhere.
function Link(link)
  if pandoc.utils.stringify(link.content) == "source" and not link.target:match("^https?://") then
    return {}
  end
end

-- Quarto loads RequireJS and jQuery from a CDN for any HTML output, in case it is a widget. Ours are plain tables.
function Meta(meta)
  local kept = pandoc.List()
  for _, include in ipairs(meta["header-includes"] or {}) do
    local html = include.text or (include[1] and include[1].text) or ""
    if not html:find("require.min.js", 1, true) then
      kept:insert(include)
    end
  end
  meta["header-includes"] = kept
  return meta
end
