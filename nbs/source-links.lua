-- show_doc puts a "source" link beside each definition. Until pyproject.toml names a repository, those lead nowhere.
function Link(link)
  if pandoc.utils.stringify(link.content) == "source" and not link.target:match("^https?://") then
    return {}
  end
end
