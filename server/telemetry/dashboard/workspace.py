"""The W&B workspace that shows what `serve --wandb` logs."""

import wandb
import wandb_workspaces.reports.v2 as reports
import wandb_workspaces.workspaces as workspaces

from draftwood.server.telemetry.dashboard.charts import WORKSPACE_SECTIONS
from draftwood.server.telemetry.dashboard.wandb_logger import X_AXIS
from draftwood.spec.errors import UserError

# W&B gives each new view a random id. A fixed one lets a later run find this view and not add another.
VIEW_NAME = "nw-draftwood01-v"


def save_workspace(project: str) -> str:
    """Create or update the workspace of `project`, or ENTITY/PROJECT, and return its URL."""
    entity, _, project = project.rpartition("/")
    try:
        api = wandb.Api()
        entity = entity or api.settings["entity"] or api.default_entity or ""
        if not entity:
            raise UserError("this W&B account has no default entity: name the project as ENTITY/PROJECT")
        api.create_project(project, entity)  # leaves an existing one as it is
        workspace = workspaces.Workspace(entity=entity, project=project, name="draftwood")
        workspace._internal_name = VIEW_NAME
        try:
            workspace = workspaces.Workspace.from_url(workspace.url)
        except ValueError as error:
            if "not found" not in str(error):
                raise UserError(f"the saved workspace cannot be read: {str(error).splitlines()[0]}") from None
        workspace.sections = _sections() + [
            section for section in workspace.sections if section.name not in WORKSPACE_SECTIONS
        ]
        return workspace.save().url
    except wandb.Error as error:
        raise UserError(f"W&B: {str(error).splitlines()[0]}") from None


def _sections() -> list[workspaces.Section]:
    return [
        workspaces.Section(
            name=name,
            is_open=True,
            panels=[
                reports.LinePlot(title=title, title_y=unit, x=X_AXIS, y=[*curves]) for title, unit, curves in charts
            ],
        )
        for name, charts in WORKSPACE_SECTIONS.items()
    ]
