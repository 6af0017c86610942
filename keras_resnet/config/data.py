"""What a user can say about how DATA is read and split."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from keras_resnet.config.architecture import Rate
from keras_resnet.config.record import AnyCase, CommaList, Record

Column = Annotated[str, BeforeValidator(str)]


class DataOptions(Record):
    task: Annotated[Literal["classify", "multilabel", "regress", "detect", "segment"], AnyCase] | None = Field(
        default=None,
        description="classify, multilabel, regress or detect, where DATA allows two (default: by the labels)",
    )
    image_column: Column | None = Field(default=None, description="a list's column of image paths or ids")
    label_columns: Annotated[tuple[Column, ...], CommaList] | None = Field(
        default=None, description="a list's column of labels, or its columns of 0/1 or of numbers, as in cat,dog"
    )
    label_separator: Annotated[str, Field(pattern="^(none|space|.)$")] | None = Field(
        default=None, description="what stands between several labels in a cell: a character, space or none"
    )
    split_column: Column | None = Field(
        default=None, description="a list's column of train, val and test, or of 0, 1 and 2 for them, or none"
    )
    group_column: Column | None = Field(
        default=None, description="a list's column whose groups each stay on one side of a split, or none"
    )
    class_level: Annotated[tuple[PositiveInt, ...], CommaList] | None = Field(
        default=None, description="which folders of a tree are the classes: 1 for the top ones, 1,2 to join two levels"
    )
    boxes: bool | None = Field(
        default=None, description="whether the boxes are the labels: the same as --task detect, or as not that"
    )

    @property
    def named_columns(self) -> list[str]:
        titles = [self.image_column, *(self.label_columns or ()), self.split_column, self.group_column]
        return [title for title in titles if title and title.lower() != "none"]


class SplitOptions(DataOptions):
    val_fraction: Rate | None = Field(
        default=None,
        description="share held out where the data has no validation split (default: 15%, less above 2,000 images)",
    )
    train_images: PositiveInt | None = Field(
        default=None, description="train on a stratified part of this many images (default: all)"
    )
